package lock

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/internal/timing"
)

func checkTTL(ttl time.Duration) error {
	if ttl < timing.MinLeaseTTL || ttl%time.Second != 0 {
		return fmt.Errorf("lock: the TTL is %v, but must be whole seconds, and %v at least", ttl, timing.MinLeaseTTL)
	}
	return nil
}

// validUntil counts from when the request was sent, since the server's count began
// later, and allows for clocks that drift and timers that fire late.
func validUntil(sent time.Time, ttl time.Duration) time.Time {
	return sent.Add(ttl - ttl/20 - timing.TimerSlack)
}

var errNewLeader = errors.New("lock: the leader changed during a renewal")

// granted is how long etcd's reply lets a lease be counted on. A proxy may answer with what is left of it.
func granted(asked time.Duration, seconds int64) time.Duration {
	return time.Duration(min(seconds, int64(asked.Seconds()))) * time.Second
}

// confirm reads key after a renewal. A deposed leader answers renewals for a
// while, which its successor knows nothing of. So one counts only if a linearizable
// read that follows it shows the same term: any later leader restarts the lease's TTL.
func confirm(ctx context.Context, cli *clientv3.Client, renewal *clientv3.LeaseKeepAliveResponse, key string) (*clientv3.GetResponse, error) {
	read, err := cli.Get(ctx, key)
	if err != nil || read.Header.GetRaftTerm() == renewal.GetRaftTerm() {
		return read, err
	}
	// A member that has caught up by snapshot reports its old term until it applies an
	// entry. A nested Txn makes one, so that the next try can succeed on an idle cluster.
	_, _ = cli.Txn(ctx).Then(clientv3.OpTxn(nil, nil, nil)).Commit()
	return read, errNewLeader
}

// tenure is a context that ends when its time runs out, unless that is extended first.
type tenure struct {
	context.Context
	end context.CancelCauseFunc

	mu sync.Mutex
	// until is zero before the tenure has begun.
	until time.Time
	timer *time.Timer
}

func newTenure(parent context.Context) *tenure {
	t := &tenure{}
	ctx, cancel := context.WithCancelCause(parent)
	t.Context = ctx
	t.end = func(cause error) {
		cancel(cause)
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.timer != nil {
			t.timer.Stop()
		}
	}
	return t
}

// extend begins or prolongs the tenure. It does not revive one that has run out.
func (t *tenure) extend(until time.Time) {
	if t.Err() != nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if !until.After(t.until) {
		return
	}
	t.until = until
	if t.timer == nil {
		t.timer = time.AfterFunc(time.Until(until), t.checkClock)
	} else {
		t.timer.Reset(time.Until(until))
	}
}

// shorten makes a tenure that has begun end at until, or sooner.
func (t *tenure) shorten(until time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if until.Before(t.until) && t.Context.Err() == nil {
		t.until = until
		t.timer.Reset(time.Until(until))
	}
}

func (t *tenure) checkClock() {
	t.mu.Lock()
	over := !t.until.IsZero() && !time.Now().Before(t.until)
	t.mu.Unlock()
	if over {
		t.end(ErrExpired)
	}
}

// Err and Done look at the clock themselves: a process that wakes from a pause may
// ask before the timer has run.
func (t *tenure) Err() error {
	t.checkClock()
	return t.Context.Err()
}

func (t *tenure) Done() <-chan struct{} {
	t.checkClock()
	return t.Context.Done()
}
