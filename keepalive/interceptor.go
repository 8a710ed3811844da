package keepalive

import (
	"context"

	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/retry"
)

// StreamClientInterceptor opens each stream through [Streams], with the backoff and
// credentials of cfg. The connection must use the balancer named [balancer.Name].
func StreamClientInterceptor(cfg retry.Config) grpc.StreamClientInterceptor {
	all := &balancer.PerConn[*Streams]{
		New: func(cc *grpc.ClientConn, pool *balancer.Pool) *Streams {
			return NewStreams(cc, retry.NewCaller(cc, pool, cfg), Config{})
		},
	}
	return func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		streams, err := all.Stream(ctx, cc, streamer)
		if err != nil {
			return nil, err
		}
		return streams.Open(ctx, desc, method, streamer, opts...)
	}
}
