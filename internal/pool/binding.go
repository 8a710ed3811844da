package pool

import (
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
)

// Binding carries a [Config] to the pools of any number of gRPC channels. As a default call option
// of those, it leads their interceptors back to the pool. That nearly always spares the call of
// [FindMethod], which stats handlers would see as a failed call.
type Binding struct {
	grpc.EmptyCallOption
	Config Config

	// claiming makes "connect, then take the pool that appeared" one step.
	claiming sync.Mutex
	// mu guards the maps. It is taken after claiming.
	mu sync.Mutex
	// unclaimed has the target of each pool whose channel is not known yet.
	unclaimed map[*Pool]string
	claimed   map[*grpc.ClientConn]*Pool
}

// Bind returns a binding for cfg.
func Bind(cfg Config) *Binding {
	return &Binding{Config: cfg, unclaimed: map[*Pool]string{}, claimed: map[*grpc.ClientConn]*Pool{}}
}

// Add announces the pool of a channel with the given canonical target.
func (b *Binding) Add(pool *Pool, target string) {
	b.locked(func() { b.unclaimed[pool] = target })
	pool.OnClose(func() { b.locked(func() { delete(b.unclaimed, pool) }) })
}

// Claim returns the pool of cc if there is only one that it can be. A client's
// one-endpoint maintenance channels share its target, so there may be several.
func (b *Binding) Claim(cc *grpc.ClientConn) (pool *Pool) {
	b.claiming.Lock()
	defer b.claiming.Unlock()
	b.locked(func() { pool = b.claimed[cc] })
	if pool != nil || cc.GetState() == connectivity.Shutdown {
		return pool
	}
	cc.Connect()
	var candidates []*Pool
	b.locked(func() {
		pool = b.claimed[cc] // a call of FindMethod may have ended meanwhile
		for candidate, target := range b.unclaimed {
			if target == cc.CanonicalTarget() {
				candidates = append(candidates, candidate)
			}
		}
	})
	if pool == nil && len(candidates) == 1 {
		pool = candidates[0]
		b.assign(cc, pool)
	}
	return pool
}

func (b *Binding) assign(cc *grpc.ClientConn, pool *Pool) {
	b.locked(func() {
		delete(b.unclaimed, pool)
		b.claimed[cc] = pool
	})
	pool.OnClose(func() { b.locked(func() { delete(b.claimed, cc) }) })
}

func (b *Binding) locked(f func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	f()
}
