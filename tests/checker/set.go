package checker

import (
	"context"
	"fmt"
	"strings"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/retry"
)

// set only grows: each element is a key of its own.
type set struct {
	*run

	mu    sync.Mutex
	reads []setRead
}

type setRead struct {
	start, end int64
	// versions has an entry for each element.
	versions map[string]int64
}

func (s *set) step(ctx context.Context, w *worker) {
	if w.random.IntN(40) > 0 {
		element := w.unique()
		key := s.prefix + "set/" + element
		_, _ = w.attempt(ctx, element, []string{key}, func(ctx context.Context) (*pb.ResponseHeader, bool, error) {
			resp, err := w.cli.Put(ctx, key, element)
			return (*pb.PutResponse)(resp).GetHeader(), true, err
		})
		return
	}
	read := setRead{start: w.now(), versions: map[string]int64{}}
	resp, err := w.cli.Get(ctx, s.prefix+"set/", clientv3.WithPrefix())
	read.end = w.now()
	if !w.read(err) {
		return
	}
	for _, kv := range resp.Kvs {
		read.versions[string(kv.Value)] = kv.Version
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reads = append(s.reads, read)
}

func (s *set) check() error {
	for element, add := range s.journal.writes {
		if !strings.HasPrefix(add.Keys[0], s.prefix+"set/") {
			continue
		}
		// An element must be there once its write was acknowledged, or any read has seen it.
		due := int64(-1)
		if add.Outcome == retry.Applied {
			due = add.End
		}
		for _, read := range s.reads {
			switch version := read.versions[element]; {
			case version > 1:
				return fmt.Errorf("%w: set element %s", ErrAppliedTwice, element)
			case version == 1 && add.Outcome == retry.NotApplied:
				return fmt.Errorf("%w: set element %s", ErrDenied, element)
			case version == 1 && (due < 0 || read.end < due):
				due = read.end
			}
		}
		for _, read := range s.reads {
			if due >= 0 && read.start > due && read.versions[element] == 0 {
				return fmt.Errorf("%w: %s", ErrSet, element)
			}
		}
	}
	return nil
}
