package pool

import (
	"context"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/outrigger/outrigger/internal/rpc"
)

// BalancerName is the name under which gRPC knows the balancer.
const BalancerName = "outrigger"

// FindMethod is the method of the call by which a channel is asked for its pool. The picker
// answers it; it reaches no server.
const FindMethod = "/outrigger.Balancer/Find"

type findKey struct{}

// AnswerFind reports whether ctx is that of a call of [FindMethod], and then gives it the pool.
func (p *Pool) AnswerFind(ctx context.Context) bool {
	answer, ok := ctx.Value(findKey{}).(**Pool)
	if ok {
		*answer = p
	}
	return ok
}

// PerChannel holds one value for each gRPC channel that an interceptor serves, made from the
// channel's pool and dropped when that closes.
type PerChannel[T any] struct {
	New func(*grpc.ClientConn, *Pool) T

	values sync.Map
	// mu makes New run once per channel.
	mu sync.Mutex
}

// Unary returns the value for cc, from within a unary interceptor.
func (p *PerChannel[T]) Unary(ctx context.Context, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts []grpc.CallOption) (T, error) {
	if value, ok := p.load(cc); ok {
		return value, nil
	}
	return p.Find(ctx, cc, opts, func(ctx context.Context) error {
		return invoker(ctx, FindMethod, &emptypb.Empty{}, &emptypb.Empty{}, cc)
	})
}

// Stream returns the value for cc, from within a stream interceptor.
func (p *PerChannel[T]) Stream(ctx context.Context, cc *grpc.ClientConn, streamer grpc.Streamer, opts []grpc.CallOption) (T, error) {
	return p.Find(ctx, cc, opts, func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		_, err := streamer(ctx, &grpc.StreamDesc{ServerStreams: true}, cc, FindMethod)
		return err
	})
}

func (p *PerChannel[T]) load(cc *grpc.ClientConn) (T, bool) {
	found, _ := p.values.Load(cc)
	value, ok := found.(T)
	return value, ok
}

// Find returns the value for cc. Unless a [Binding] among opts knows the pool, it uses call to invoke [FindMethod] on cc.
func (p *PerChannel[T]) Find(ctx context.Context, cc *grpc.ClientConn, opts []grpc.CallOption, call func(context.Context) error) (T, error) {
	value, ok := p.load(cc)
	if ok {
		return value, nil
	}
	pool, err := find(ctx, cc, opts, call)
	if err != nil {
		return value, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if value, ok := p.load(cc); ok {
		return value, nil
	}
	value = p.New(cc, pool)
	p.values.Store(cc, value)
	pool.OnClose(func() { p.values.Delete(cc) })
	return value, nil
}

func find(ctx context.Context, cc *grpc.ClientConn, opts []grpc.CallOption, call func(context.Context) error) (*Pool, error) {
	binding, bound := rpc.LastOption[*Binding](opts)
	if bound {
		if pool := binding.Claim(cc); pool != nil {
			return pool, nil
		}
	}
	var pool *Pool
	switch err := call(context.WithValue(ctx, findKey{}, &pool)); {
	case pool == nil && (err == nil || status.Code(err) == codes.Unimplemented):
		return nil, status.Errorf(codes.FailedPrecondition, "outrigger: the connection does not use the %q balancer", BalancerName)
	case pool == nil:
		return nil, err
	case bound:
		binding.assign(cc, pool)
	}
	return pool, nil
}
