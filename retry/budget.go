package retry

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/status"
)

// Each call earns a tenth of a retry, so a cluster that fails everything sees
// little more load than the callers bring.
const (
	retryCost     = 10
	initialBudget = 5 * retryCost
	maxBudget     = 50 * retryCost
)

// budget pays for retries that no member's failure explains. Its zero value holds initialBudget.
type budget struct{ earned atomic.Int64 }

func (b *budget) earn() {
	if b.earned.Load() < maxBudget-initialBudget {
		b.earned.Add(1)
	}
}

func (b *budget) spend() bool {
	if b.earned.Add(-retryCost) >= -initialBudget {
		return true
	}
	b.earned.Add(retryCost)
	return false
}

// maxBackoff caps the wait between attempts, unless the configured first wait is longer.
const maxBackoff = time.Second

// Backoff waits after the given number of failures in a row, twice as long for each.
// It returns a gRPC status if ctx ends first.
func (c *Caller) Backoff(ctx context.Context, failures int) error {
	wait := min(c.cfg.Backoff<<min(failures-1, 10), max(maxBackoff, c.cfg.Backoff))
	timer := time.NewTimer(wait + time.Duration(float64(wait)*c.cfg.Jitter*(2*rand.Float64()-1)))
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-c.pool.Context().Done():
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
	return nil
}
