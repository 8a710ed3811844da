package balancer

import (
	"context"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
)

// FindMethod is the method of the call by which [PerConn] asks a connection for its
// pool. The picker answers it; it reaches no server.
const FindMethod = "/outrigger.Balancer/Find"

type findKey struct{}

// PerConn holds one value for each connection that an interceptor serves, made from
// the connection's pool and dropped when that closes.
type PerConn[T any] struct {
	// Binding, if the connections were dialed with one, nearly always spares the
	// call of [FindMethod], which stats handlers would see as a failed call.
	Binding *Binding
	// New makes the value for a connection.
	New func(*grpc.ClientConn, *Pool) T

	values sync.Map
	// mu makes New run once per connection.
	mu sync.Mutex
}

// Unary returns the value for cc, from within a unary interceptor.
func (p *PerConn[T]) Unary(ctx context.Context, cc *grpc.ClientConn, invoker grpc.UnaryInvoker) (T, error) {
	if value, ok := p.load(cc); ok {
		return value, nil
	}
	return p.Find(ctx, cc, func(ctx context.Context) error {
		return invoker(ctx, FindMethod, &emptypb.Empty{}, &emptypb.Empty{}, cc)
	})
}

// Stream returns the value for cc, from within a stream interceptor.
func (p *PerConn[T]) Stream(ctx context.Context, cc *grpc.ClientConn, streamer grpc.Streamer) (T, error) {
	return p.Find(ctx, cc, func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		_, err := streamer(ctx, &grpc.StreamDesc{ServerStreams: true}, cc, FindMethod)
		return err
	})
}

func (p *PerConn[T]) load(cc *grpc.ClientConn) (T, bool) {
	found, _ := p.values.Load(cc)
	value, ok := found.(T)
	return value, ok
}

// Find returns the value for cc. It may use call to invoke [FindMethod] on cc.
func (p *PerConn[T]) Find(ctx context.Context, cc *grpc.ClientConn, call func(context.Context) error) (T, error) {
	if value, ok := p.claim(cc); ok {
		return value, nil
	}
	var pool *Pool
	err := call(context.WithValue(ctx, findKey{}, &pool))
	if pool == nil {
		if err == nil || status.Code(err) == codes.Unimplemented {
			err = status.Errorf(codes.FailedPrecondition, "outrigger: the connection does not use the %q balancer", Name)
		}
		var none T
		return none, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if value, ok := p.load(cc); ok {
		return value, nil
	}
	pool.binding.forget(pool)
	return p.store(cc, pool), nil
}

func (p *PerConn[T]) claim(cc *grpc.ClientConn) (T, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	value, ok := p.load(cc)
	if !ok && p.Binding != nil {
		if pool := p.Binding.claim(cc); pool != nil {
			return p.store(cc, pool), true
		}
	}
	return value, ok
}

func (p *PerConn[T]) store(cc *grpc.ClientConn, pool *Pool) T {
	value := p.New(cc, pool)
	p.values.Store(cc, value)
	pool.OnClose(func() { p.values.Delete(cc) })
	return value
}

// claim returns the pool of cc if there is only one that it can be. A client's
// one-endpoint maintenance connections share its target, so there may be several.
func (b *Binding) claim(cc *grpc.ClientConn) *Pool {
	b.claiming.Lock()
	defer b.claiming.Unlock()
	if cc.GetState() == connectivity.Shutdown {
		return nil
	}
	cc.Connect()
	b.mu.Lock()
	defer b.mu.Unlock()
	var found *Pool
	for pool := range b.unclaimed {
		if pool.target == cc.CanonicalTarget() {
			if found != nil {
				return nil
			}
			found = pool
		}
	}
	delete(b.unclaimed, found)
	return found
}

func (b *Binding) offer(pool *Pool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.unclaimed[pool] = struct{}{}
}

func (b *Binding) forget(pool *Pool) {
	if b == nil {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.unclaimed, pool)
}
