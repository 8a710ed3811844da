// Package pool holds the connections of one gRPC channel, and routes calls by what package health
// knows of their members. The balancer drives it; the interceptors ask it where to send.
package pool

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	grpcresolver "google.golang.org/grpc/resolver"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/endpoint"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/queue"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/wait"
	"github.com/outrigger/outrigger/resolver"
)

// Config configures a [Pool].
type Config struct {
	// Logger, if set, receives one line per change of state.
	Logger  *zap.Logger
	Monitor evidence.MonitorConfig
	// Group, if set, shares probes with other pools.
	Group  *health.Group
	Lookup endpoint.Lookup
	// FollowMembership keeps the given endpoints when auto-sync brings the advertised ones.
	FollowMembership bool
	// FixedToken is an auth token that every call carries, and that cannot be renewed.
	FixedToken string

	// Pick is the policy, and Pinned whether that holds one connection only. The balancer sets both.
	Pick   func(need rpc.Need, turn uint64, candidates []Candidate) *Conn
	Pinned bool
}

// Driver is gRPC's side of a pool.
type Driver interface {
	// NewTransport returns the means to connect c. It does not dial yet.
	NewTransport(c *Conn, address grpcresolver.Address) Transport
	// Publish is told of each new view, in order.
	Publish(*View)
	// NextStreamTurn deals the members out to the streams of this process's pools.
	NextStreamTurn() uint64
}

// Pool is the members of one gRPC channel, and what is known of them.
type Pool struct {
	// Cluster has the evidence that concerns all members.
	Cluster *evidence.Cluster

	cfg       Config
	driver    Driver
	monitor   *health.Monitor
	log       stateLog
	logLines  queue.Queue[func()]
	logClosed atomic.Bool
	endpoints endpointList
	// seedsDropped is whether the endpoints leave out a seed.
	seedsDropped atomic.Bool
	// pin is nil unless the policy is pinned.
	pin *pin

	ctx    context.Context
	cancel context.CancelFunc
	// started is false on a channel that has served only calls for one named member. Such a
	// pool neither probes nor logs.
	started atomic.Bool
	// turns rotate calls over the members, one counter for each need.
	turns [rpc.Needs]atomic.Uint64
	// streamTurn says which member this pool's streams belong on.
	streamTurn func() uint64

	view atomic.Pointer[View]
	// conns maps endpoint names to connections. It is replaced, never changed.
	conns atomic.Pointer[map[string]*Conn]
	// unusable is why the pool has no endpoint, if it has none.
	unusable atomic.Pointer[error]

	// mu orders changes to conns, and dialing and disconnecting. It is taken before a transport's
	// lock, and that before the monitor's.
	mu sync.Mutex
	// publishing orders views, and guards gatherUntil. It is taken after the monitor's lock.
	publishing  sync.Mutex
	gatherUntil time.Time
	// closing guards onClose, and puts Go before the wait for work. No lock is taken under it.
	closing sync.Mutex
	onClose []func()
	work    sync.WaitGroup
}

// New returns a pool with no endpoints.
func New(cfg Config, driver Driver) *Pool {
	cfg.Logger = cmp.Or(cfg.Logger, zap.NewNop())
	p := &Pool{Cluster: evidence.NewCluster(time.Now()), cfg: cfg, driver: driver, streamTurn: sync.OnceValue(driver.NextStreamTurn)}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	p.log.write = p.Log
	p.logLines = queue.Queue[func()]{Limit: maxLogLines, Start: func(drain func()) { go drain() }, Deliver: func(write func()) { write() }}
	for i := range p.turns {
		p.turns[i].Store(uint64(rand.Uint32())) // clients must not all start on one member
	}
	p.conns.Store(&map[string]*Conn{})
	p.view.Store(newView(health.Snapshot{}, nil))
	p.monitor = health.NewMonitor(p.Cluster, cfg.Monitor, cfg.Group, p.publish)
	p.endpoints.proxied = map[string]grpcresolver.Address{}
	p.endpoints.discovery = resolver.NewDiscovery(cfg.Lookup, p.setTargets)
	if cfg.Pinned {
		p.pin = &pin{timer: wait.Timer(p.applyPin)}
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

// Len is the number of connections.
func (p *Pool) Len() int { return len(*p.conns.Load()) }

// SetToken lets probes use the client's auth token.
func (p *Pool) SetToken(token evidence.Token) { p.monitor.SetToken(token) }

// FixedToken is that of the [Config].
func (p *Pool) FixedToken() string { return p.cfg.FixedToken }

// ResolveNow looks the names up again soon.
func (p *Pool) ResolveNow() { p.endpoints.discovery.ResolveNow() }

// Context ends when the gRPC channel closes.
func (p *Pool) Context() context.Context { return p.ctx }

// Go runs f on a goroutine that closing waits for, so f must end with [Pool.Context].
// It reports false, and does not run f, once that has ended.
func (p *Pool) Go(f func()) bool {
	p.closing.Lock()
	defer p.closing.Unlock()
	open := p.ctx.Err() == nil
	if open {
		p.work.Go(f)
	}
	return open
}

// OnClose has f run when the gRPC channel closes, or now if it has. Closing waits for f.
func (p *Pool) OnClose(f func()) {
	p.closing.Lock()
	closed := p.ctx.Err() != nil
	if !closed {
		p.onClose = append(p.onClose, f)
	}
	p.closing.Unlock()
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
		p.log.record(s)
	}
	if p.pin != nil {
		p.narrow(view)
	}
	if p.gatherUntil.IsZero() && len(view.healthy) > 0 {
		p.gatherUntil = time.Now().Add(timing.Gather + view.healthy[0].Conn.Latency()/2)
	}
	if p.pin == nil && slices.ContainsFunc(s.Members, func(m health.Member) bool { return m.State == health.Connecting }) {
		view.gatherUntil = p.gatherUntil
	}
	p.view.Swap(view).retire()
	// After the swap, since restoreSeeds judges by the view.
	if s.Quorum >= health.Stalled && p.seedsDropped.Swap(false) {
		p.Go(p.restoreSeeds)
	}
	p.driver.Publish(view)
}

// Close disconnects, and waits for all that the pool has started.
func (p *Pool) Close() {
	p.closing.Lock()
	p.cancel()
	onClose := p.onClose
	p.closing.Unlock()
	p.mu.Lock()
	for _, c := range *p.conns.Load() {
		c.Transport.Disconnect()
	}
	p.mu.Unlock()
	p.monitor.Close()
	p.endpoints.discovery.Close()
	p.work.Wait()
	p.closeLog()
	if p.pin != nil {
		p.pin.timer.Stop()
	}
	for _, f := range onClose {
		f()
	}
}
