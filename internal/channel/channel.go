// Package channel is what the unary calls and the streams of one gRPC channel do alike:
// add headers, log in again, and back off.
package channel

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

// Channel is a gRPC channel with its pool.
type Channel struct {
	ClientConn *grpc.ClientConn
	Pool       *pool.Pool

	credentials Credentials
	backoff     time.Duration
	jitter      float64
	headers     atomic.Pointer[headers]
	tokens      tokenUses
}

// New takes the credentials, first backoff and jitter of a retry.Config.
func New(cc *grpc.ClientConn, p *pool.Pool, credentials Credentials, first time.Duration, jitter float64) *Channel {
	return &Channel{
		ClientConn: cc, Pool: p, credentials: credentials,
		backoff: cmp.Or(max(first, 0), timing.FirstBackoff), jitter: cmp.Or(min(max(jitter, 0), 1), 0.5),
	}
}

// Backoff waits after the given number of failures in a row, and not at all after none.
// It returns a gRPC status if ctx ends first.
func (c *Channel) Backoff(ctx context.Context, failures int) error {
	if failures == 0 {
		return nil
	}
	select {
	case <-time.After(backoff.Jitter(backoff.Delay(c.backoff, max(timing.MaxBackoff, c.backoff), failures-1), c.jitter)):
	case <-c.Pool.Context().Done():
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
	return nil
}

// Judge returns the verdict on the error of an attempt that was sent.
func (c *Channel) Judge(plan *rpc.Plan, req any, opts []grpc.CallOption, err error) rpc.Rule {
	return plan.Judge(req, opts, err, c.Pool.View().ChecksTxnsFully())
}
