package retry

import (
	"context"

	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/balancer"
)

// UnaryClientInterceptor runs each call through a [Caller]. The connection must use
// the balancer named [balancer.Name], and no retry policy that covers writes.
func UnaryClientInterceptor(cfg Config) grpc.UnaryClientInterceptor {
	callers := &balancer.PerConn[*Caller]{
		New: func(cc *grpc.ClientConn, pool *balancer.Pool) *Caller { return NewCaller(cc, pool, cfg) },
	}
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		caller, err := callers.Unary(ctx, cc, invoker)
		if err != nil {
			return err
		}
		return caller.Invoke(ctx, method, req, reply, invoker, opts...)
	}
}
