package checker

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/outrigger/outrigger/retry"
)

// journal holds what the client said of every write.
type journal struct {
	mu sync.Mutex
	// writes is keyed by the unique value that ends each key's new value.
	writes map[string]*write
	counts Report
}

type write struct {
	Keys    []string
	Outcome retry.Outcome
	Error   string `json:",omitempty"`
	// Revision is 0 unless the reply came.
	Revision   int64
	Start, End int64
}

// attempt runs a write of value to keys, and takes the client at its word, be that the
// error's or the record's. f returns the reply's header, and whether the write's branch ran.
func (w *worker) attempt(ctx context.Context, value string, keys []string, f func(context.Context) (*pb.ResponseHeader, bool, error)) (*write, error) {
	ctx, recorder := retry.WithRecorder(ctx)
	entry := &write{Keys: keys, Start: w.now()}
	header, wrote, err := f(ctx)
	entry.End, entry.Outcome = w.now(), retry.OutcomeOf(err)
	if entry.Outcome == retry.Unknown {
		entry.Outcome = recorder.Last().Outcome
	}

	j := &w.journal
	j.mu.Lock()
	defer j.mu.Unlock()
	switch {
	case err == nil:
		j.counts.Succeeded++
		w.saw(header)
		entry.Revision = header.GetRevision()
		if !wrote {
			entry.Outcome = retry.NotApplied
		}
	case entry.Outcome == retry.NotApplied:
		j.counts.NotApplied++
		entry.Error = err.Error()
	default:
		j.counts.Unknown++
		entry.Error = err.Error()
	}
	if value != "" {
		j.writes[value] = entry
	}
	return entry, err
}

// read counts a read, and reports whether it succeeded.
func (w *worker) read(err error) bool {
	w.journal.count(func(r *Report) {
		r.Reads++
		if err != nil {
			r.FailedReads++
		}
	})
	return err == nil
}

func (j *journal) count(add func(*Report)) {
	j.mu.Lock()
	defer j.mu.Unlock()
	add(&j.counts)
}

// saw runs under the journal's lock.
func (r *run) saw(h *pb.ResponseHeader) { r.revision.Store(max(r.revision.Load(), h.GetRevision())) }

func (j *journal) report() Report {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.counts
}

func (r *run) save(watchers *watchers) error {
	text, err := json.MarshalIndent(map[string]any{"seed": r.cfg.Seed, "writes": r.journal.writes, "watches": watchers.all}, "", " ")
	return errors.Join(err, os.MkdirAll(r.cfg.Dir, 0o755), os.WriteFile(filepath.Join(r.cfg.Dir, "history.json"), text, 0o644))
}
