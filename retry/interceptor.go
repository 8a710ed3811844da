package retry

import (
	"cmp"
	"context"

	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/internal/batch"
	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/monotonic"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/receipt"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/unary"
)

// UnaryClientInterceptor sees each unary call through its attempts. The connection must use
// the balancer named "outrigger", and no retry policy that covers writes.
func UnaryClientInterceptor(cfg Config) grpc.UnaryClientInterceptor {
	cfg.MaxAttempts, cfg.GiveUpAfter = cmp.Or(cfg.MaxAttempts, 100), cmp.Or(cfg.GiveUpAfter, timing.GiveUp)
	callers := &pool.PerChannel[*caller]{New: func(cc *grpc.ClientConn, p *pool.Pool) *caller {
		c := newCaller(channel.New(cc, p, cfg.Credentials, cfg.Backoff, cfg.Jitter), cfg)
		c.layers = withLayers(c, c.Channel, cfg)
		return c
	}}
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		c, err := callers.Unary(ctx, cc, invoker, opts)
		if err != nil {
			return err
		}
		call := c.begin(ctx, method, req, reply, invoker, opts)
		return c.conclude(call, c.layers.Send(&call.Request))
	}
}

// withLayers puts what cfg asks for above the attempts.
func withLayers(next unary.Sender, ch *channel.Channel, cfg Config) unary.Sender {
	if cfg.ReceiptPrefix != "" {
		next = receipt.Over(next, ch, cfg.ReceiptPrefix, cfg.MaxAttempts)
	}
	if cfg.BatchReads || cfg.BatchWrites {
		next = batch.Over(next, ch.Pool, batch.Config{Reads: cfg.BatchReads, Writes: cfg.BatchWrites})
	}
	if cfg.MonotonicReads {
		next = monotonic.Over(next, ch.Pool)
	}
	return next
}
