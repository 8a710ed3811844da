package resolver

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"time"
)

// minRefresh is about the least time between two lookups of one entry.
const minRefresh = time.Second

// ErrResolving is the [Target.Err] of an entry whose first lookup is under way.
var ErrResolving = errors.New("looking up the name")

// Config configures a [Discovery]. The zero value is usable.
type Config struct {
	// DNS answers the lookups. The default is the system's resolver.
	DNS *net.Resolver
	// Refresh is about how often names are looked up again. The default is 30 s.
	Refresh time.Duration
	// TLS is whether the connection uses it, which decides the SRV service.
	TLS bool
	// KeepNames leaves host names as they are given, as a custom dialer expects.
	KeepNames bool
}

// Target is one place to keep a connection to.
type Target struct {
	// Address is what the dialer receives, and ServerName what TLS verifies.
	Address, ServerName string
	// Source is the Address of the [Endpoint] that led here.
	Source string
	// Err, if set, is why there is nothing to dial yet. Address is then the entry's.
	Err error
}

// Discovery turns endpoints into targets, and keeps those up to date with DNS. When
// a lookup fails, the last good answer stands.
type Discovery struct {
	cfg      Config
	onChange func([]Target)
	work     sync.WaitGroup

	// mu guards the fields below and those of each entry, and orders the calls of onChange.
	mu      sync.Mutex
	entries []*entry
	closed  bool
}

type entry struct {
	Endpoint
	targets []Target
	// stop and hurry are nil if the entry needs no lookup.
	stop  context.CancelFunc
	hurry chan struct{}
}

// NewDiscovery returns a discovery that reports each new list of targets to onChange.
func NewDiscovery(cfg Config, onChange func([]Target)) *Discovery {
	cfg.Refresh = max(cmp.Or(cfg.Refresh, 30*time.Second), minRefresh)
	return &Discovery{cfg: cfg, onChange: onChange}
}

// Set replaces the endpoints, and reports the targets known so far before it returns.
func (d *Discovery) Set(endpoints []Endpoint) {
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

// Hurry looks the names up again soon, as is due when a connection has failed.
func (d *Discovery) Hurry() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, e := range d.entries {
		select {
		case e.hurry <- struct{}{}:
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

func (d *Discovery) start(endpoint Endpoint) *entry {
	e := &entry{Endpoint: endpoint, targets: []Target{endpoint.target(endpoint.Address)}}
	if endpoint.IsSRV() || d.expands(endpoint.Address) {
		e.targets[0].Err = ErrResolving
		ctx, stop := context.WithCancel(context.Background())
		e.stop, e.hurry = stop, make(chan struct{}, 1)
		d.work.Go(func() { d.follow(ctx, e) })
	}
	return e
}

func (e Endpoint) target(address string) Target {
	return Target{Address: address, ServerName: e.ServerName, Source: e.Address}
}

func (d *Discovery) report() {
	var targets []Target
	for _, e := range d.entries {
		for _, t := range e.targets {
			if !slices.ContainsFunc(targets, func(other Target) bool { return other.Address == t.Address }) {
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
		} else if wait = minRefresh; !resolved {
			d.update(ctx, e, []Target{d.unresolved(e.Endpoint, err)})
		}
		// The jitter keeps a fleet that started together from asking together.
		wait = wait*3/4 + rand.N(wait/4)
		if !sleep(ctx, min(wait, minRefresh), nil) || !sleep(ctx, wait-minRefresh, e.hurry) {
			return
		}
	}
}

// unresolved leaves a name that has never resolved to the dialer, if that asks the same DNS.
func (d *Discovery) unresolved(e Endpoint, err error) Target {
	t := e.target(e.Address)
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

func (d *Discovery) update(ctx context.Context, e *entry, targets []Target) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if ctx.Err() == nil && !slices.Equal(targets, e.targets) {
		e.targets = targets
		d.report()
	}
}
