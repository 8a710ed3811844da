// Package load puts a steady workload on an etcd client and judges the result:
// which calls failed, how long they took, whether every write was applied
// as often as the client said, and how a watch and some leases fared.
//
// The workload is an open loop. Calls start on schedule however many are
// stuck, so a stall counts against every call that it would have hit.
package load

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// StandardDeadline limits each call of the standard workload.
const StandardDeadline = 5 * time.Second

// Config describes a workload. The zero value is the standard one.
type Config struct {
	// Prefix starts every key. It must be unused, and is random if empty.
	Prefix string
	// Gets, Puts and Swaps are calls per second: 100, 50 and 50 if zero, and
	// none if negative.
	Gets, Puts, Swaps int
	// Burst, if set, is how many calls are made at once each time that one is due.
	Burst int
	// Deadline limits each call; StandardDeadline if zero.
	Deadline time.Duration
	// MaxPending, if set, skips the calls that fall due while so many are in flight,
	// so that a slow machine is not buried.
	MaxPending int
	// Others take turns at the calls with the run's own client.
	Others []*clientv3.Client
	// CallsOnly leaves out the watch over the run's keys, and the ten 5 s leases.
	CallsOnly bool
}

// A Run is a workload in progress, and afterwards its record. Its methods are
// safe for concurrent use.
type Run struct {
	cfg     Config
	cli     *clientv3.Client
	callers []*clientv3.Client
	// idleKeys lends each key to one Swap at a time, so that they do not compete.
	idleKeys chan swapKey

	stopPacing, abortCalls context.CancelFunc
	workers                sync.WaitGroup

	// The watches and leases outlast Stop, so that late events still arrive.
	open       context.Context
	endWatches context.CancelFunc
	watchers   sync.WaitGroup
	leases     *Leases

	mu      sync.Mutex // guards the fields below
	calls   []Call     // in order of Start
	pending int
	watches []*watch
}

// Start creates the keys that the workload needs and sets it going. The context
// bounds only the start; the calls go on until Stop, and the rest until Close.
func Start(ctx context.Context, cli *clientv3.Client, cfg Config) (*Run, error) {
	cfg.Prefix = cmp.Or(cfg.Prefix, "load/"+rand.Text()+"/")
	cfg.Gets, cfg.Puts, cfg.Swaps = cmp.Or(cfg.Gets, 100), cmp.Or(cfg.Puts, 50), cmp.Or(cfg.Swaps, 50)
	cfg.Deadline = cmp.Or(cfg.Deadline, StandardDeadline)
	keys, err := createSwapKeys(ctx, cli, cfg)
	if err != nil {
		return nil, fmt.Errorf("start load: %w", err)
	}

	r := &Run{cfg: cfg, cli: cli, callers: append(slices.Clip(cfg.Others), cli), idleKeys: keys}
	calling, abortCalls := context.WithCancel(context.WithoutCancel(ctx))
	pacing, stopPacing := context.WithCancel(calling)
	r.abortCalls, r.stopPacing = abortCalls, stopPacing
	r.open, r.endWatches = context.WithCancel(context.WithoutCancel(ctx))
	if err := r.startStreams(ctx); err != nil {
		return nil, fmt.Errorf("start load: %w", err)
	}
	for kind, rate := range map[Kind]int{Get: cfg.Gets, Put: cfg.Puts, Swap: cfg.Swaps} {
		if rate > 0 {
			r.workers.Go(func() {
				pace(pacing, time.Second/time.Duration(rate), func() {
					for range max(cfg.Burst, 1) {
						r.workers.Go(func() { r.call(calling, kind) })
					}
				})
			})
		}
	}
	return r, nil
}

func (r *Run) startStreams(ctx context.Context) (err error) {
	leases := 10
	if r.cfg.CallsOnly {
		leases = 0
	}
	r.leases, err = HoldLeases(ctx, r.cli, r.leasePrefix(), leases, 5)
	if err != nil || r.cfg.CallsOnly {
		return err
	}
	w, err := r.openWatch(ctx, r.cli)
	if err != nil {
		r.Close()
		return err
	}
	r.watches = []*watch{w}
	return nil
}

// own closes a client with the run.
func (r *Run) own(cli *clientv3.Client) {
	r.watchers.Go(func() {
		<-r.open.Done()
		cli.Close()
	})
}

// Client returns the client that the run was started on.
func (r *Run) Client() *clientv3.Client { return r.cli }

func (r *Run) leasePrefix() string { return r.cfg.Prefix + "lease/" }

// LeasesLost is [Leases.Lost] for the run's leases. Verify audits them.
func (r *Run) LeasesLost(from, to time.Time) int { return r.leases.Lost(from, to) }

// pace calls tick once per interval. Unlike a ticker, it makes up for ticks
// that it was too late for.
func pace(ctx context.Context, interval time.Duration, tick func()) {
	for next := time.Now(); ctx.Err() == nil; next = next.Add(interval) {
		select {
		case <-time.After(time.Until(next)):
			tick()
		case <-ctx.Done():
		}
	}
}

// Stop starts no more calls, and waits for those in flight to end.
func (r *Run) Stop() {
	r.stopPacing()
	r.workers.Wait()
	r.abortCalls()
}

// StopAll stops runs at the same moment, so that none goes on while another's calls end.
func StopAll(runs ...*Run) {
	var stopping sync.WaitGroup
	for _, r := range runs {
		stopping.Go(r.Stop)
	}
	stopping.Wait()
}

// Close ends the whole workload. Calls in flight are cancelled, and fail.
func (r *Run) Close() {
	r.abortCalls()
	r.workers.Wait()
	r.leases.Close() // first, or the closing of their client would count them lost
	r.endWatches()
	r.watchers.Wait()
}

func (r *Run) call(ctx context.Context, kind Kind) {
	r.mu.Lock()
	if r.cfg.MaxPending > 0 && r.pending >= r.cfg.MaxPending {
		r.mu.Unlock()
		return
	}
	r.pending++
	index, call := len(r.calls), Call{Kind: kind, Start: time.Now(), Pending: true}
	r.calls = append(r.calls, call)
	r.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, r.cfg.Deadline)
	defer cancel()
	call.value = strconv.Itoa(index)
	cli := r.callers[index%len(r.callers)]
	switch kind {
	case Get:
		_, call.Err = cli.Get(ctx, swapKeyName(r.cfg.Prefix, 0))
	case Put:
		call.Err = r.put(ctx, cli, &call)
	case Swap:
		call.Err = r.swap(ctx, cli, &call)
	}
	call.Duration, call.Pending = time.Since(call.Start), false

	r.mu.Lock()
	r.calls[index] = call
	r.pending--
	r.mu.Unlock()
}

// put writes a key of its own, whose version then counts the times it was applied.
func (r *Run) put(ctx context.Context, cli clientv3.KV, call *Call) error {
	call.key = r.cfg.Prefix + "put/" + call.value
	resp, err := cli.Put(ctx, call.key, call.value)
	if err == nil {
		call.revision = resp.Header.Revision
	}
	return err
}

// Calls returns the calls that started in [from, to), oldest first, including
// those in flight. A zero time leaves that end open.
func (r *Run) Calls(from, to time.Time) []Call {
	r.mu.Lock()
	defer r.mu.Unlock()
	calls := r.calls[firstSince(r.calls, from):]
	if !to.IsZero() {
		calls = calls[:firstSince(calls, to)]
	}
	calls, now := slices.Clone(calls), time.Now()
	for i := range calls {
		if calls[i].Pending {
			calls[i].Duration = now.Sub(calls[i].Start)
		}
	}
	return calls
}

func firstSince(calls []Call, t time.Time) int {
	i, _ := slices.BinarySearchFunc(calls, t, func(c Call, t time.Time) int { return c.Start.Compare(t) })
	return i
}

// Summary summarizes the calls that started in [from, to).
func (r *Run) Summary(from, to time.Time) Summary { return Summarize(r.Calls(from, to)) }
