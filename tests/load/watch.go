package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// The faults of a watch that [Run.Verify] reports, for use with errors.Is.
var (
	ErrEventLost     = errors.New("watch event lost")
	ErrEventRepeated = errors.New("watch event repeated or out of order")
)

// A watch records the events for a run's writes. If it begins on a member that
// lags, they include those of the setup, which share revisions.
type watch struct {
	// member and since are from the "created" reply.
	member uint64
	since  int64
	cancel context.CancelFunc

	mu      sync.Mutex // guards the fields below
	events  []event    // in order of arrival
	ended   time.Time
	failure error // why it ended, unless it was told to
}

type event struct {
	write
	revision int64
	arrived  time.Time
}

// openWatch watches the run's keys from now, until the run is closed.
func (r *Run) openWatch(ctx context.Context, cli *clientv3.Client) (*watch, error) {
	watching, cancel := context.WithCancel(r.open)
	defer context.AfterFunc(ctx, cancel)()
	replies := cli.Watch(watching, r.cfg.Prefix, clientv3.WithPrefix(), clientv3.WithCreatedNotify())
	created := <-replies
	if !created.Created || created.Err() != nil {
		cancel()
		return nil, errors.Join(errors.New("the watch was not created"), created.Err(), ctx.Err())
	}
	w := &watch{member: created.Header.MemberId, since: created.Header.Revision, cancel: cancel}
	r.watchers.Go(func() { w.record(watching, replies, r.leasePrefix()) })
	return w, nil
}

func (w *watch) record(ctx context.Context, replies clientv3.WatchChan, ignored string) {
	var last error
	for reply := range replies {
		last = reply.Err()
		now := time.Now()
		w.mu.Lock()
		for _, e := range reply.Events {
			if key := string(e.Kv.Key); !strings.HasPrefix(key, ignored) {
				w.events = append(w.events, event{write{key, string(e.Kv.Value)}, e.Kv.ModRevision, now})
			}
		}
		w.mu.Unlock()
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ended = time.Now()
	if ctx.Err() == nil {
		w.failure = errors.Join(errors.New("the watch ended"), last)
	}
}

// WatchEveryMember adds watches, each on a new client from connect, until the
// given number of members carry one. A fault proves nothing about a watch on
// another member. The run closes the clients.
func (r *Run) WatchEveryMember(ctx context.Context, members int, connect func() (*clientv3.Client, error)) error {
	covered := map[uint64]bool{}
	for _, w := range r.allWatches() {
		covered[w.member] = true
	}
	for tries := 0; len(covered) < members; tries++ {
		if tries == 30*members {
			return fmt.Errorf("%d clients reached only %d of %d members", tries, len(covered), members)
		}
		cli, err := connect()
		if err != nil {
			return err
		}
		w, err := r.openWatch(ctx, cli)
		if err != nil {
			cli.Close()
			return err
		}
		if covered[w.member] {
			w.cancel()
			cli.Close()
			continue
		}
		covered[w.member] = true
		r.own(cli)
		r.mu.Lock()
		r.watches = append(r.watches, w)
		r.mu.Unlock()
	}
	return nil
}

// reached returns the revision up to which the watch has its events.
func (w *watch) reached() int64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.events) == 0 {
		return w.since
	}
	return max(w.since, w.events[len(w.events)-1].revision)
}

func (r *Run) allWatches() []*watch {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clip(r.watches)
}

// WatchLag returns the longest time from a write's acknowledgement to its event,
// over all watches and the writes that started in [from, to). An event still to
// come counts with the time so far. A zero time leaves that end open.
func (r *Run) WatchLag(from, to time.Time) (worst time.Duration) {
	calls := r.Calls(from, to)
	for _, w := range r.allWatches() {
		worst = max(worst, w.lag(calls, time.Now()))
	}
	return worst
}

func (w *watch) lag(calls []Call, now time.Time) (worst time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.ended.IsZero() && w.failure == nil {
		now = w.ended
	}
	arrivals := map[int64]time.Time{}
	for _, e := range slices.Backward(w.events) {
		arrivals[e.revision] = e.arrived
	}
	for _, call := range calls {
		if call.revision > w.since {
			arrived, ok := arrivals[call.revision]
			if !ok {
				arrived = now
			}
			worst = max(worst, arrived.Sub(call.End()))
		}
	}
	return worst
}

// verify waits for the watch to catch up with the store, and compares the two.
// A watch that was closed is judged as far as it got.
func (w *watch) verify(ctx context.Context, applied map[write][]int64) error {
	var stored []event
	for write, revisions := range applied {
		for _, revision := range revisions {
			if revision > w.since {
				stored = append(stored, event{write: write, revision: revision})
			}
		}
	}
	slices.SortFunc(stored, byRevisionAndKey)
	for {
		w.mu.Lock()
		events, ended, failure := slices.Clip(w.events), !w.ended.IsZero(), w.failure
		w.mu.Unlock()
		if err := compareEvents(events, stored); err != nil {
			return err
		}
		switch {
		case failure != nil:
			return fmt.Errorf("%w: %w", ErrEventLost, failure)
		case ended || len(events) >= len(stored):
			return nil
		case ctx.Err() != nil:
			return fmt.Errorf("%w: still waiting for revision %d: %w", ErrEventLost, stored[len(events)].revision, ctx.Err())
		}
		time.Sleep(sampleInterval)
	}
}

// compareEvents allows events to stop short, and to go on beyond stored: a write
// that timed out may be applied late.
func compareEvents(events, stored []event) error {
	for i := 1; i < len(events); i++ {
		if events[i].revision < events[i-1].revision {
			return fmt.Errorf("%w: revision %d came after %d", ErrEventRepeated, events[i].revision, events[i-1].revision)
		}
	}
	events = slices.SortedFunc(slices.Values(events), byRevisionAndKey)
	for i, e := range events {
		if i > 0 && byRevisionAndKey(e, events[i-1]) == 0 {
			return fmt.Errorf("%w: %s came twice at revision %d", ErrEventRepeated, e.key, e.revision)
		}
		if i < len(stored) && (e.revision != stored[i].revision || e.write != stored[i].write) {
			return fmt.Errorf("%w: got %s at revision %d, want %s at %d", ErrEventLost, e.key, e.revision, stored[i].key, stored[i].revision)
		}
	}
	return nil
}

func byRevisionAndKey(a, b event) int {
	return cmp.Or(cmp.Compare(a.revision, b.revision), cmp.Compare(a.key, b.key))
}
