package load

import (
	"context"
	"sync"
	"time"
)

// A Kind is a kind of call.
type Kind int

// The kinds of call in the workload.
const (
	// Get is a linearizable read of one key.
	Get Kind = iota
	// Put is an unconditional write.
	Put
	// Swap is Kubernetes' update: if the mod revision is the one known, put, else get.
	Swap
)

// String returns the name of the kind.
func (k Kind) String() string { return [...]string{"Get", "Put", "Swap"}[k] }

// A Call is the record of one call.
type Call struct {
	Kind  Kind
	Start time.Time
	// Duration is the time taken, or the time so far if the call is Pending.
	Duration time.Duration
	Pending  bool
	Err      error

	// For writes:
	key      string
	value    string // unique to the call
	revision int64  // at which it was acknowledged
	refused  bool   // a Swap that took its else branch
}

// End returns when the call returned, or, if it is Pending, when it was looked at.
func (c Call) End() time.Time { return c.Start.Add(c.Duration) }

// Series starts n calls at a steady rate, each with the given deadline. It returns a
// function that waits for them all.
func Series(ctx context.Context, n, perSecond int, deadline time.Duration, call func(context.Context) error) func() Stats {
	calls := make([]Call, n)
	var running sync.WaitGroup
	running.Go(func() {
		tick := time.Tick(time.Second / time.Duration(perSecond))
		for i := range calls {
			<-tick
			running.Go(func() {
				ctx, cancel := context.WithTimeout(ctx, deadline)
				defer cancel()
				start := time.Now()
				err := call(ctx)
				calls[i] = Call{Start: start, Duration: time.Since(start), Err: err}
			})
		}
	})
	return func() Stats {
		running.Wait()
		return Summarize(calls).Stats
	}
}
