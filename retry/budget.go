package retry

import (
	"sync/atomic"

	"github.com/outrigger/outrigger/internal/rpc"
)

// Each call earns a tenth of a retry, so a cluster that fails everything sees
// little more load than the callers bring.
const (
	retryCost                = 10
	firstRetries, maxRetries = 5 * retryCost, 50 * retryCost
)

// Each read earns a twentieth of its own hedge, and a hedge that wins is refunded. So only
// needless hedges are limited, and those of large reads to two at a time.
const (
	smallHedgeCost, bulkHedgeCost = 20, 64 * smallHedgeCost
	maxHedgeBudget                = 2 * bulkHedgeCost
)

func hedgeCost(class rpc.Class) int64 {
	if class.Small() {
		return smallHedgeCost
	}
	return bulkHedgeCost
}

// budget pays for attempts that no member's failure explains.
type budget struct {
	balance atomic.Int64
	limit   int64
}

func (b *budget) fill(balance, limit int64) {
	b.balance.Store(balance)
	b.limit = limit
}

func (b *budget) earn(n int64) {
	if room := b.limit - b.balance.Load(); room > 0 {
		b.balance.Add(min(n, room))
	}
}

func (b *budget) spend(n int64) bool {
	if b.balance.Add(-n) >= 0 || n == 0 {
		return true
	}
	b.balance.Add(n)
	return false
}
