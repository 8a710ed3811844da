package checker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/retry"
)

// watchers all follow the run's keys, and must all see one sequence.
type watchers struct {
	*run
	cancel  context.CancelFunc
	running sync.WaitGroup
	// caughtUp gets one result from each watcher, when that has seen the last key or has failed.
	caughtUp chan error
	count    int
	writer   *clientv3.Client

	mu  sync.Mutex
	all []*stretch
	// strays are events that reached a watch on other keys.
	strays []error
}

// stretch is what one watch delivered. A compaction can end it, and begin another.
type stretch struct {
	// From and To are the revisions that it covers.
	From, To int64
	Events   []event
}

type event struct {
	Revision   int64
	Key, Value string
}

func (r *run) startWatchers(ctx context.Context, pool []*clientv3.Client) (*watchers, error) {
	ws := &watchers{run: r, caughtUp: make(chan error, len(pool)), count: len(pool), writer: pool[0]}
	ctx, ws.cancel = context.WithCancel(ctx)
	for _, cli := range pool {
		watch := cli.Watch(ctx, r.prefix, clientv3.WithPrefix(), clientv3.WithCreatedNotify())
		created := <-watch
		if !created.Created {
			ws.stop()
			return nil, fmt.Errorf("the watch did not start: %w", created.Err())
		}
		ws.running.Go(func() { ws.caughtUp <- ws.follow(ctx, cli, watch, created.Header.Revision+1) })
	}
	// Each client shares some of these with the others, which a proxy then serves in another way.
	for i, cli := range pool {
		for _, part := range []string{"lists/", fmt.Sprint("unused", i), "registers/", "set/"} {
			watch := cli.Watch(ctx, r.prefix+part, clientv3.WithPrefix())
			ws.running.Go(func() { ws.followPart(watch, r.prefix+part) })
		}
	}
	return ws, nil
}

func (ws *watchers) followPart(watch clientv3.WatchChan, prefix string) {
	for resp := range watch {
		for _, e := range resp.Events {
			if !strings.HasPrefix(string(e.Kv.Key), prefix) {
				ws.mu.Lock()
				defer ws.mu.Unlock()
				ws.strays = append(ws.strays, fmt.Errorf("%w: the watch on %s got an event on %s", ErrWatch, prefix, e.Kv.Key))
				return
			}
		}
	}
}

func (ws *watchers) follow(ctx context.Context, cli *clientv3.Client, watch clientv3.WatchChan, from int64) error {
	s := &stretch{From: from, To: from - 1}
	ws.mu.Lock()
	ws.all = append(ws.all, s)
	ws.mu.Unlock()
	for resp := range watch {
		if err := resp.Err(); errors.Is(err, rpctypes.ErrCompacted) && resp.CompactRevision > s.To {
			from := resp.CompactRevision + 1
			return ws.follow(ctx, cli, cli.Watch(ctx, ws.prefix, clientv3.WithPrefix(), clientv3.WithRev(from)), from)
		} else if err != nil {
			return fmt.Errorf("%w: it ended at revision %d: %w", ErrWatch, s.To, err)
		}
		for _, e := range resp.Events {
			s.Events, s.To = append(s.Events, event{e.Kv.ModRevision, string(e.Kv.Key), string(e.Kv.Value)}), max(s.To, e.Kv.ModRevision)
			if string(e.Kv.Key) == ws.prefix+lastKey {
				return nil
			}
		}
	}
	return fmt.Errorf("%w: it closed at revision %d", ErrWatch, s.To)
}

const lastKey = "last"

// catchUp writes a last key until every watcher has seen it.
func (ws *watchers) catchUp(ctx context.Context) (err error) {
	defer ws.stop()
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for left := ws.count; left > 0; {
		_, _ = ws.writer.Put(ctx, ws.prefix+lastKey, "")
		select {
		case result := <-ws.caughtUp:
			left, err = left-1, errors.Join(err, result)
		case <-time.After(200 * time.Millisecond):
		case <-ctx.Done():
			return errors.Join(err, fmt.Errorf("%w: %d watchers never caught up", ErrNoProgress, left))
		}
	}
	return err
}

func (ws *watchers) stop() {
	ws.cancel()
	ws.running.Wait()
}

func (ws *watchers) events() (count int) {
	ws.stop()
	for _, s := range ws.all {
		count += len(s.Events)
	}
	return count
}

func (ws *watchers) check() error {
	anomalies := ws.strays
	for i, s := range ws.all {
		anomalies = append(anomalies, ws.checkAgainstWrites(s))
		for _, other := range ws.all[:i] {
			from, to := max(s.From, other.From), min(s.To, other.To)
			if !slices.Equal(s.between(from, to), other.between(from, to)) {
				anomalies = append(anomalies, fmt.Errorf("%w: two watchers disagree between revisions %d and %d", ErrWatch, from, to))
			}
		}
	}
	return errors.Join(anomalies...)
}

func (s *stretch) between(from, to int64) []event {
	return slices.DeleteFunc(slices.Clone(s.Events), func(e event) bool { return e.Revision < from || e.Revision > to })
}

func (ws *watchers) checkAgainstWrites(s *stretch) error {
	type written struct{ key, value string }
	revisions, latest := map[written]int64{}, map[string]int64{}
	last := s.From
	for _, e := range s.Events {
		if e.Revision < last || e.Revision == latest[e.Key] {
			return fmt.Errorf("%w: %v is out of order or repeated", ErrWatch, e)
		}
		last, latest[e.Key] = e.Revision, e.Revision
		if e.Value == "" {
			continue
		}
		id := written{e.Key, e.Value[strings.LastIndexByte(e.Value, ' ')+1:]}
		switch w := ws.journal.writes[id.value]; {
		case w == nil:
			return fmt.Errorf("%w: nobody wrote %v", ErrWatch, e)
		case revisions[id] != 0:
			return fmt.Errorf("%w: %v, and at revision %d", ErrAppliedTwice, e, revisions[id])
		case w.Outcome == retry.NotApplied:
			return fmt.Errorf("%w: %v", ErrDenied, e)
		}
		revisions[id] = e.Revision
	}
	for value, w := range ws.journal.writes {
		for _, key := range w.Keys {
			if w.Outcome == retry.Applied && w.Revision >= s.From && w.Revision <= s.To && revisions[written{key, value}] != w.Revision {
				return fmt.Errorf("%w: no event for %s=%s at revision %d", ErrWatch, key, value, w.Revision)
			}
		}
	}
	return nil
}
