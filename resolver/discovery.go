package resolver

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/endpoint"
	"github.com/outrigger/outrigger/internal/timing"
)

// Discovery turns endpoints into targets, and keeps those up to date with DNS. When
// a lookup fails, the last good answer stands.
//
// The gRPC resolver has one, and so has the balancer, for the endpoints that clientv3's resolver passes on.
type Discovery struct {
	cfg      endpoint.Lookup
	onChange func([]endpoint.Target)
	work     sync.WaitGroup

	// mu guards the fields below and those of each entry, and orders the calls of onChange.
	mu      sync.Mutex
	entries []*entry
	closed  bool
}

type entry struct {
	endpoint.Endpoint
	targets []endpoint.Target
	// stop and resolveNow are nil if the entry needs no lookup.
	stop       context.CancelFunc
	resolveNow chan struct{}
}

// NewDiscovery returns a discovery that reports each new list of targets to onChange.
func NewDiscovery(cfg endpoint.Lookup, onChange func([]endpoint.Target)) *Discovery {
	cfg.Refresh = max(cmp.Or(cfg.Refresh, timing.DNSRefresh), timing.MinDNSRefresh)
	return &Discovery{cfg: cfg, onChange: onChange}
}

// Set replaces the endpoints, and reports the targets known so far before it returns.
func (d *Discovery) Set(endpoints []endpoint.Endpoint) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return
	}
	earlier := d.entries
	d.entries = nil
	for _, e := range endpoints {
		if i := slices.IndexFunc(earlier, func(old *entry) bool { return old.Address == e.Address }); i >= 0 {
			d.entries = append(d.entries, earlier[i])
			earlier = slices.Delete(earlier, i, i+1)
		} else {
			d.entries = append(d.entries, d.start(e))
		}
	}
	stopAll(earlier)
	d.report()
}

// ResolveNow looks the names up again soon, as is due when a connection has failed.
func (d *Discovery) ResolveNow() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, e := range d.entries {
		select {
		case e.resolveNow <- struct{}{}:
		default:
		}
	}
}

// Close ends the lookups and waits for them.
func (d *Discovery) Close() {
	d.mu.Lock()
	d.closed = true
	stopAll(d.entries)
	d.mu.Unlock()
	d.work.Wait()
}

func stopAll(entries []*entry) {
	for _, e := range entries {
		if e.stop != nil {
			e.stop()
		}
	}
}

func (d *Discovery) start(given endpoint.Endpoint) *entry {
	e := &entry{Endpoint: given, targets: []endpoint.Target{given.Target(given.Address)}}
	if e.IsSRV() || d.expands(e.Address) {
		e.targets[0].Err = endpoint.ErrResolving
		ctx, stop := context.WithCancel(context.Background())
		e.stop, e.resolveNow = stop, make(chan struct{}, 1)
		d.work.Go(func() { d.follow(ctx, e) })
	}
	return e
}

func (d *Discovery) report() {
	var targets []endpoint.Target
	for _, e := range d.entries {
		for _, t := range e.targets {
			if !slices.ContainsFunc(targets, func(other endpoint.Target) bool { return other.Address == t.Address }) {
				targets = append(targets, t)
			}
		}
	}
	d.onChange(targets)
}

func (d *Discovery) follow(ctx context.Context, e *entry) {
	for resolved := false; ; {
		targets, err := d.lookUp(ctx, e.Endpoint)
		wait := d.cfg.Refresh
		if err == nil {
			resolved = true
			d.update(ctx, e, targets)
		} else {
			wait = timing.MinDNSRefresh
		}
		if !resolved {
			d.update(ctx, e, []endpoint.Target{d.unresolved(e.Endpoint, err)})
		}
		wait -= backoff.Within(wait / 4)
		if !sleep(ctx, min(wait, timing.MinDNSRefresh), nil) || !sleep(ctx, wait-timing.MinDNSRefresh, e.resolveNow) {
			return
		}
	}
}

// unresolved leaves a name that has never resolved to the dialer, if that asks the same DNS.
func (d *Discovery) unresolved(e endpoint.Endpoint, err error) endpoint.Target {
	t := e.Target(e.Address)
	if e.IsSRV() || d.cfg.DNS != nil {
		t.Err = err
	}
	return t
}

func sleep(ctx context.Context, d time.Duration, interrupt <-chan struct{}) bool {
	select {
	case <-ctx.Done():
	case <-interrupt:
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

func (d *Discovery) update(ctx context.Context, e *entry, targets []endpoint.Target) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if ctx.Err() == nil && !slices.Equal(targets, e.targets) {
		e.targets = targets
		d.report()
	}
}
