package balancer

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	grpcbalancer "google.golang.org/grpc/balancer"
	grpcresolver "google.golang.org/grpc/resolver"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/resolver"
)

// gatherFor is how far behind the first member the others may be at the start, and still share its first calls.
const gatherFor = 50 * time.Millisecond

// Pool is the balancer of one gRPC connection: its members, and what is known of them.
type Pool struct {
	cc      grpcbalancer.ClientConn
	opts    grpcbalancer.BuildOptions
	target  string
	binding *Binding
	cfg     Config
	monitor *health.Monitor
	journal journal
	roster  roster
	// seedsAside is whether the roster leaves out a seed.
	seedsAside atomic.Bool
	// pin is nil unless the policy is [Pinned].
	pin    *pin
	chores sync.WaitGroup

	ctx    context.Context
	cancel context.CancelFunc
	// started is false on a connection that has served only calls for one named
	// member. Such a pool neither probes nor logs.
	started atomic.Bool
	// turns rotate calls over the members, one counter for each Need.
	turns [needs]atomic.Uint64
	// homeTurn says which member this pool's streams belong on.
	homeTurn func() uint64

	view atomic.Pointer[View]
	// conns maps endpoint names to connections. It is replaced, never changed.
	conns atomic.Pointer[map[string]*Conn]
	// unusable is why the pool has no endpoint, if it has none.
	unusable atomic.Pointer[error]

	// mu orders changes to conns and to each Conn's SubConn, guards onClose, and puts
	// Go before the wait for chores. It is taken before the monitor's lock.
	mu      sync.Mutex
	onClose []func()
	// publishing orders views, and guards gatherUntil. It is taken after the monitor's lock.
	publishing  sync.Mutex
	gatherUntil time.Time
}

func newPool(cc grpcbalancer.ClientConn, opts grpcbalancer.BuildOptions, binding *Binding, nextHome func() uint64) *Pool {
	p := &Pool{cc: cc, opts: opts, target: opts.Target.String(), binding: binding, homeTurn: sync.OnceValue(nextHome)}
	if binding != nil {
		p.cfg = binding.cfg
	}
	if p.cfg.Logger == nil {
		p.cfg.Logger = zap.NewNop()
	}
	p.journal.log, p.journal.spawn = p.cfg.Logger, p.chores.Go
	p.ctx, p.cancel = context.WithCancel(context.Background())
	for i := range p.turns {
		p.turns[i].Store(uint64(rand.Uint32())) // clients must not all start on one member
	}
	p.conns.Store(&map[string]*Conn{})
	p.view.Store(newView(health.Snapshot{}, nil))
	p.monitor = health.NewMonitor(health.Config{OnChange: p.publish, IdleInterval: p.cfg.IdleProbeInterval, ClusterID: p.cfg.ClusterID, Group: p.cfg.Group})
	p.roster.proxied = map[string]grpcresolver.Address{}
	p.roster.discovery = resolver.NewDiscovery(resolver.Config{
		DNS: p.cfg.DNS, Refresh: p.cfg.DNSRefresh, TLS: resolver.UsesTLS(opts.DialCreds),
		KeepNames: opts.Dialer != nil || opts.Target.URL.Scheme == resolver.Scheme,
	}, p.setTargets)
	switch p.cfg.Policy.(type) {
	case nil:
		p.cfg.Policy = Default()
	case pinned:
		p.pin = &pin{timer: time.AfterFunc(time.Hour, p.applyPin)}
		p.pin.timer.Stop()
	case leaderWrites, roundRobin, leaderOnly, leastLatency:
	default:
		p.cfg.Policy = shield(p.cfg.Policy)
	}
	if binding != nil {
		binding.offer(p)
	}
	return p
}

// Start begins to probe the members. The first call that depends on their health does so too.
func (p *Pool) Start() {
	if !p.started.Load() && !p.started.Swap(true) {
		p.monitor.Start()
	}
}

// Started reports whether the pool probes its members.
func (p *Pool) Started() bool { return p.started.Load() }

// Snapshot returns what is known of the cluster now.
func (p *Pool) Snapshot() health.Snapshot { return p.monitor.Snapshot() }

// View returns the latest verdicts. It takes no lock.
func (p *Pool) View() *View { return p.view.Load() }

// SetToken lets probes use the client's auth token.
func (p *Pool) SetToken(token string) { p.monitor.SetToken(token) }

// Revision returns the highest revision in any reply so far.
func (p *Pool) Revision() int64 { return p.monitor.Revision() }

// Rewind lowers [Pool.Revision], once the cluster's history is known to have gone back.
func (p *Pool) Rewind(from, to int64) { p.monitor.Rewind(from, to) }

// Context ends when the gRPC connection closes.
func (p *Pool) Context() context.Context { return p.ctx }

// Logger returns the pool's logger.
func (p *Pool) Logger() *zap.Logger { return p.cfg.Logger }

// Go runs f on a goroutine that closing the gRPC connection waits for, so f must end
// with [Pool.Context]. It reports false, and does not run f, once that has ended.
func (p *Pool) Go(f func()) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	open := p.ctx.Err() == nil
	if open {
		p.chores.Go(f)
	}
	return open
}

// OnClose has f run when the gRPC connection closes, or now if it has. Closing waits for f.
func (p *Pool) OnClose(f func()) {
	p.mu.Lock()
	closed := p.ctx.Err() != nil
	if !closed {
		p.onClose = append(p.onClose, f)
	}
	p.mu.Unlock()
	if closed {
		f()
	}
}

// publish turns a snapshot into the view that calls are routed by.
func (p *Pool) publish(s health.Snapshot) {
	p.publishing.Lock()
	defer p.publishing.Unlock()
	view := newView(s, *p.conns.Load())
	if p.started.Load() {
		p.journal.record(s)
	}
	if p.pin != nil {
		p.narrow(view)
	}
	if p.gatherUntil.IsZero() && len(view.healthy) > 0 {
		p.gatherUntil = time.Now().Add(gatherFor + view.healthy[0].Latency()/2)
	}
	if p.pin == nil && slices.ContainsFunc(s.Members, func(m health.Member) bool { return m.State == health.Connecting }) {
		view.gatherUntil = p.gatherUntil
	}
	p.view.Swap(view).retire()
	// After the swap, since the recall judges by the view.
	if s.Quorum >= health.Stalled && p.seedsAside.Swap(false) {
		p.chores.Go(p.recallSeeds)
	}
	p.cc.UpdateState(grpcbalancer.State{ConnectivityState: view.connectivity(), Picker: picker{p}})
}

func (p *Pool) close() {
	p.mu.Lock()
	p.cancel()
	for _, c := range *p.conns.Load() {
		c.hangUp()
	}
	onClose := p.onClose
	p.mu.Unlock()
	p.monitor.Close()
	p.roster.discovery.Close()
	p.chores.Wait()
	if p.pin != nil {
		p.pin.timer.Stop()
	}
	p.binding.forget(p)
	for _, f := range onClose {
		f()
	}
}
