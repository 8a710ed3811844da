package keepalive

import (
	"context"

	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/retry"
)

// Option changes how streams behave.
type Option func(*options)

type options struct{ forClientv3 bool }

// ForClientv3 is for a connection whose watches are clientv3's, which closes a watch without
// an error if the server cancels it. When etcd refuses to resume a watch, as after a permission
// was revoked, the stream then breaks instead, so that clientv3 resumes its watches itself and
// reports the refusal to the one concerned.
func ForClientv3() Option { return func(o *options) { o.forClientv3 = true } }

// StreamClientInterceptor makes streams outlive a member, with the backoff, credentials and
// observer of cfg. The connection must use the balancer named "outrigger".
func StreamClientInterceptor(cfg retry.Config, opts ...Option) grpc.StreamClientInterceptor {
	var o options
	for _, opt := range opts {
		opt(&o)
	}
	openers := &pool.PerChannel[*opener]{New: func(cc *grpc.ClientConn, p *pool.Pool) *opener {
		return &opener{Channel: channel.New(cc, p, cfg.Credentials, cfg.Backoff, cfg.Jitter), cfg: cfg, options: o}
	}}
	return func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		opener, err := openers.Stream(ctx, cc, streamer, opts)
		if err != nil {
			return nil, err
		}
		return opener.open(ctx, desc, method, streamer, opts)
	}
}
