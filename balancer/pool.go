package balancer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"
	grpcbalancer "google.golang.org/grpc/balancer"
	grpcresolver "google.golang.org/grpc/resolver"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/resolver"
)

// Pool is the balancer of one gRPC connection: its members, and what is known of them.
type Pool struct {
	cc      grpcbalancer.ClientConn
	target  string
	binding *Binding
	cfg     Config
	monitor *health.Monitor
	journal journal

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

	// mu orders changes to conns and to each Conn's SubConn, and guards onClose.
	// It is taken before the monitor's lock.
	mu      sync.Mutex
	onClose []func()
	// publishing orders views. It is taken after the monitor's lock.
	publishing sync.Mutex
}

func newPool(cc grpcbalancer.ClientConn, opts grpcbalancer.BuildOptions, binding *Binding, nextHome func() uint64) *Pool {
	p := &Pool{cc: cc, target: opts.Target.String(), binding: binding, homeTurn: sync.OnceValue(nextHome)}
	if binding != nil {
		p.cfg = binding.cfg
	}
	if p.cfg.Logger == nil {
		p.cfg.Logger = zap.NewNop()
	}
	p.journal.log = p.cfg.Logger
	p.ctx, p.cancel = context.WithCancel(context.Background())
	for i := range p.turns {
		p.turns[i].Store(uint64(rand.Uint32())) // clients must not all start on one member
	}
	p.conns.Store(&map[string]*Conn{})
	p.view.Store(newView(health.Snapshot{}, nil))
	p.monitor = health.NewMonitor(health.Config{OnChange: p.publish, IdleInterval: p.cfg.IdleProbeInterval})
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

// Context ends when the gRPC connection closes.
func (p *Pool) Context() context.Context { return p.ctx }

// Logger returns the pool's logger.
func (p *Pool) Logger() *zap.Logger { return p.cfg.Logger }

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

// resolved takes a new endpoint list from the gRPC resolver.
func (p *Pool) resolved(state grpcresolver.State) {
	addresses, err := usableAddresses(state)
	if err != nil {
		p.cfg.Logger.Warn("ignoring unusable etcd endpoints", zap.Error(err))
	}
	if len(addresses) > 0 {
		p.unusable.Store(nil)
		p.setAddresses(addresses)
		return
	}
	// An empty list is a mistake, and would strand a client that works.
	if err == nil {
		err = errors.New("the endpoint list is empty")
	}
	if len(*p.conns.Load()) == 0 {
		p.unusable.Store(&err)
		p.publish(health.Snapshot{})
	}
}

// namedAddress is an address and the name under which the snapshot lists it.
type namedAddress struct {
	name    string
	address grpcresolver.Address
}

// usableAddresses cleans what clientv3's resolver passes on, such as the arguments of SetEndpoints.
func usableAddresses(state grpcresolver.State) (usable []namedAddress, err error) {
	for i, endpoint := range state.Endpoints {
		for _, address := range endpoint.Addresses {
			if address.Attributes != nil { // an HTTP proxy's address, with the real one hidden in it
				usable = append(usable, namedAddress{fmt.Sprintf("%s#%d", address.Addr, i+1), address})
				continue
			}
			parsed, parseErr := resolver.Parse(address.Addr)
			err = errors.Join(err, parseErr)
			for _, e := range parsed {
				if e.Address == address.Addr && address.ServerName != "" {
					e.ServerName = address.ServerName
				}
				usable = append(usable, namedAddress{e.Address, grpcresolver.Address{Addr: e.Address, ServerName: e.ServerName}})
			}
		}
	}
	return usable, err
}

func (p *Pool) setAddresses(addresses []namedAddress) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return
	}
	wanted := map[string]bool{}
	for _, a := range addresses {
		wanted[a.name] = true
		if (*p.conns.Load())[a.name] == nil {
			c := &Conn{pool: p, name: a.name, address: a.address}
			c.Endpoint = p.monitor.Add(a.name, c.redial)
			p.editConns(func(conns map[string]*Conn) { conns[a.name] = c })
			c.dial()
		}
	}
	for name, c := range *p.conns.Load() {
		if !wanted[name] {
			// Remove publishes a picker, which wakes a call that picked c as it hung up.
			c.hangUp()
			c.Remove()
			p.editConns(func(conns map[string]*Conn) { delete(conns, name) })
		}
	}
}

func (p *Pool) editConns(edit func(map[string]*Conn)) {
	conns := maps.Clone(*p.conns.Load())
	edit(conns)
	p.conns.Store(&conns)
}

// publish turns a snapshot into the view that calls are routed by.
func (p *Pool) publish(s health.Snapshot) {
	p.publishing.Lock()
	defer p.publishing.Unlock()
	view := newView(s, *p.conns.Load())
	if p.started.Load() {
		p.journal.record(s)
	}
	close(p.view.Swap(view).changed)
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
	p.binding.forget(p)
	for _, f := range onClose {
		f()
	}
}
