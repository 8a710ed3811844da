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
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	grpcbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/serviceconfig"

	"github.com/outrigger/outrigger/health"
)

// Name selects the balancer in a gRPC service config.
const Name = "outrigger"

func init() {
	b := &builder{}
	b.homes.Store(uint64(mathrand.Uint32()))
	grpcbalancer.Register(b)
}

// Config configures the pools of a [Binding]. The zero value is usable.
type Config struct {
	// Logger receives one line per change of state.
	Logger *zap.Logger
	// IdleProbeInterval, if set, is the longest that a member goes unprobed.
	IdleProbeInterval time.Duration
	// Policy chooses among healthy members. The default is [Default].
	Policy Policy
	// ClusterID, if set, is the only cluster to serve.
	ClusterID uint64
	// DNS and DNSRefresh are as in the resolver's Config.
	DNS        *net.Resolver
	DNSRefresh time.Duration
	// Group, if set, shares probes with other pools.
	Group *health.Group
	// FollowMembership keeps the given endpoints when auto-sync brings the advertised ones.
	FollowMembership bool
}

// Binding carries a [Config] to the balancers of any number of gRPC connections.
// gRPC builds a balancer from JSON alone, so the service config holds a ticket
// that leads back here.
type Binding struct {
	cfg    Config
	ticket string

	// claiming makes "connect, then take the pool that appeared" one step.
	claiming sync.Mutex
	// mu guards unclaimed. It is taken after claiming.
	mu        sync.Mutex
	unclaimed map[*Pool]struct{}
}

// Bind returns a binding for cfg.
func Bind(cfg Config) *Binding {
	b := &Binding{cfg: cfg, ticket: rand.Text(), unclaimed: map[*Pool]struct{}{}}
	registered, _ := grpcbalancer.Get(Name).(*builder)
	registered.bindings.Store(b.ticket, weak.Make(b))
	runtime.AddCleanup(b, func(ticket string) { registered.bindings.Delete(ticket) }, b.ticket)
	return b
}

// DialOptions select the balancer with this binding's configuration. They must come
// after any option that they are to override.
func (b *Binding) DialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithDisableServiceConfig(),
		grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"loadBalancingConfig":[{%q:{"ticket":%q}}]}`, Name, b.ticket)),
		// What remains are gRPC's transparent retries, of requests that no server has seen.
		grpc.WithDisableRetry(),
		// Going idle would drop all that is known of the members.
		grpc.WithIdleTimeout(0),
		grpc.WithDefaultCallOptions(keepBinding{binding: b}),
	}
}

// keepBinding does nothing but keep the binding alive as long as its dial options.
type keepBinding struct {
	grpc.EmptyCallOption
	binding *Binding
}

// FastReconnect caps the wait between connection attempts near one second. gRPC's
// default grows to two minutes, which a member's return would have to sit out.
func FastReconnect() grpc.DialOption {
	return grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.3, MaxDelay: 800 * time.Millisecond},
		MinConnectTimeout: 5 * time.Second,
	})
}

// builder is what gRPC holds under Name.
type builder struct {
	// bindings maps tickets to weak.Pointer[Binding].
	bindings sync.Map
	// homes deals the members out to the streams of this process in turn, from a random start.
	homes atomic.Uint64
}

type parsedConfig struct {
	serviceconfig.LoadBalancingConfig `json:"-"`

	Ticket  string `json:"ticket"`
	binding *Binding
}

func (*builder) Name() string { return Name }

func (b *builder) Build(cc grpcbalancer.ClientConn, opts grpcbalancer.BuildOptions) grpcbalancer.Balancer {
	return &adapter{builder: b, cc: cc, opts: opts}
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
		pointer, _ := found.(weak.Pointer[Binding])
		cfg.binding = pointer.Value()
	}
	if cfg.binding == nil {
		return nil, fmt.Errorf("outrigger: balancer config: ticket %q was not issued by this process", cfg.Ticket)
	}
	return &cfg, nil
}

// adapter is the balancer as gRPC sees it. The pool comes with the first update,
// which is the first to bring the configuration.
type adapter struct {
	builder *builder
	cc      grpcbalancer.ClientConn
	opts    grpcbalancer.BuildOptions
	pool    *Pool
}

func (a *adapter) UpdateClientConnState(s grpcbalancer.ClientConnState) error {
	if a.pool == nil {
		var binding *Binding
		if cfg, ok := s.BalancerConfig.(*parsedConfig); ok {
			binding = cfg.binding
		}
		a.pool = newPool(a.cc, a.opts, binding, func() uint64 { return a.builder.homes.Add(1) })
	}
	a.pool.resolved(s.ResolverState)
	return nil
}

func (a *adapter) ResolverError(err error) {
	if a.pool == nil {
		a.cc.UpdateState(failingState(err))
	}
}

func (*adapter) UpdateSubConnState(grpcbalancer.SubConn, grpcbalancer.SubConnState) {}

// ExitIdle has nothing to do: connections are never left idle.
func (*adapter) ExitIdle() {}

func (a *adapter) Close() {
	if a.pool != nil {
		a.pool.close()
	}
}
