// Package balancer keeps one connection per etcd endpoint and chooses the member
// for each call: reads go round robin over the healthy members, and writes go to
// the leader, or wait while the leader is in doubt.
//
// It is the only package that uses gRPC's experimental balancer API. Importing it
// registers the balancer under [Name].
package balancer

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	mathrand "math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"weak"

	"google.golang.org/grpc"
	grpcbackoff "google.golang.org/grpc/backoff"
	grpcbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/base"
	"google.golang.org/grpc/connectivity"
	grpcresolver "google.golang.org/grpc/resolver"
	"google.golang.org/grpc/serviceconfig"

	"github.com/outrigger/outrigger/internal/endpoint"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/resolver"
)

// Name selects the balancer in a gRPC service config.
const Name = pool.BalancerName

func init() {
	b := &builder{}
	b.streamTurns.Store(uint64(mathrand.Uint32()))
	grpcbalancer.Register(b)
}

// Bind is how package client configures the balancer. gRPC builds that from JSON alone, so the
// service config holds a ticket that leads back to the binding. The options must come after any
// that they are to override.
func Bind(binding *pool.Binding, policy Policy) []grpc.DialOption {
	usePolicy(&binding.Config, policy)
	ticket := rand.Text()
	registered, _ := grpcbalancer.Get(Name).(*builder)
	registered.bindings.Store(ticket, weak.Make(binding))
	runtime.AddCleanup(binding, func(ticket string) { registered.bindings.Delete(ticket) }, ticket)
	return []grpc.DialOption{
		grpc.WithDisableServiceConfig(),
		grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"loadBalancingConfig":[{%q:{"ticket":%q}}]}`, Name, ticket)),
		// What remains are gRPC's transparent retries, of requests that no server has seen.
		grpc.WithDisableRetry(),
		// Going idle would drop all that is known of the members.
		grpc.WithIdleTimeout(0),
		// This also keeps the binding alive.
		grpc.WithDefaultCallOptions(binding),
	}
}

// FastReconnect caps the wait between connection attempts near one second. gRPC's
// default grows to two minutes, which a member's return would have to sit out.
func FastReconnect() grpc.DialOption {
	return grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           grpcbackoff.Config{BaseDelay: timing.FirstReconnect, Multiplier: 1.6, Jitter: 0.3, MaxDelay: timing.MaxReconnect},
		MinConnectTimeout: timing.Connect,
	})
}

// builder is what gRPC holds under Name.
type builder struct {
	// bindings maps tickets to weak.Pointer[pool.Binding].
	bindings sync.Map
	// streamTurns deals the members out to the streams of this process in turn, from a random start.
	streamTurns atomic.Uint64
}

type parsedConfig struct {
	serviceconfig.LoadBalancingConfig `json:"-"`

	Ticket  string `json:"ticket"`
	binding *pool.Binding
}

func (*builder) Name() string { return Name }

func (b *builder) Build(cc grpcbalancer.ClientConn, opts grpcbalancer.BuildOptions) grpcbalancer.Balancer {
	return &etcdBalancer{builder: b, cc: cc, opts: opts}
}

func (b *builder) ParseConfig(text json.RawMessage) (serviceconfig.LoadBalancingConfig, error) {
	var cfg parsedConfig
	if err := json.Unmarshal(text, &cfg); err != nil {
		return nil, fmt.Errorf("outrigger: balancer config: %w", err)
	}
	if cfg.Ticket == "" {
		return &cfg, nil
	}
	if found, ok := b.bindings.Load(cfg.Ticket); ok {
		pointer, _ := found.(weak.Pointer[pool.Binding])
		cfg.binding = pointer.Value()
	}
	if cfg.binding == nil {
		return nil, fmt.Errorf("outrigger: balancer config: ticket %q was not issued by this process", cfg.Ticket)
	}
	return &cfg, nil
}

// etcdBalancer is the balancer as gRPC sees it, and the [pool.Driver]. The pool comes with
// the first update, which is the first to bring the configuration.
type etcdBalancer struct {
	builder *builder
	cc      grpcbalancer.ClientConn
	opts    grpcbalancer.BuildOptions
	pool    *pool.Pool
	// bound is whether the channel has the options of [Bind].
	bound bool
}

func (b *etcdBalancer) UpdateClientConnState(s grpcbalancer.ClientConnState) error {
	if b.pool == nil {
		var binding *pool.Binding
		if cfg, ok := s.BalancerConfig.(*parsedConfig); ok {
			binding = cfg.binding
		}
		b.makePool(binding)
	}
	b.pool.SetResolved(s.ResolverState)
	return nil
}

func (b *etcdBalancer) makePool(binding *pool.Binding) {
	var cfg pool.Config
	b.bound = binding != nil
	if b.bound {
		cfg = binding.Config
	} else {
		usePolicy(&cfg, Default())
	}
	cfg.Lookup.TLS = endpoint.UsesTLS(b.opts.DialCreds)
	cfg.Lookup.KeepNames = b.opts.Dialer != nil || b.opts.Target.URL.Scheme == resolver.Scheme
	b.pool = pool.New(cfg, b)
	if b.bound {
		binding.Add(b.pool, b.opts.Target.String())
	}
}

func (b *etcdBalancer) ResolverError(err error) {
	if b.pool == nil {
		b.cc.UpdateState(grpcbalancer.State{ConnectivityState: connectivity.TransientFailure, Picker: base.NewErrPicker(err)})
	}
}

func (*etcdBalancer) UpdateSubConnState(grpcbalancer.SubConn, grpcbalancer.SubConnState) {}

// ExitIdle has nothing to do: connections are never left idle.
func (*etcdBalancer) ExitIdle() {}

func (b *etcdBalancer) Close() {
	if b.pool != nil {
		b.pool.Close()
	}
}

func (b *etcdBalancer) NewTransport(c *pool.Conn, address grpcresolver.Address) pool.Transport {
	return &transport{conn: c, balancer: b, address: address}
}

func (b *etcdBalancer) Publish(v *pool.View) {
	b.cc.UpdateState(grpcbalancer.State{ConnectivityState: v.Connectivity(), Picker: picker{b}})
}

func (b *etcdBalancer) NextStreamTurn() uint64 { return b.builder.streamTurns.Add(1) }
