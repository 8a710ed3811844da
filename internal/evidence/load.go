package evidence

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

// Load is how busy the client keeps the cluster and itself. All members share it, since
// each applies every write.
type Load struct {
	small, bulk atomic.Int64
	bulkCost    atomic.Int64
	lag         atomic.Pointer[backoff.Decaying]
}

// Queueing is how much later than usual any answer may come for the calls in flight.
func (l *Load) Queueing() time.Duration {
	return time.Duration(l.small.Load())*timing.SmallCallCost + time.Duration(l.bulk.Load()*l.bulkCost.Load())
}

// Lagging is the same for a client that runs behind.
func (l *Load) Lagging(now time.Time) time.Duration {
	if lag := l.lag.Load(); lag != nil {
		return 2 * lag.At(now, timing.LoadHalfLife)
	}
	return 0
}

// Backlog is the queueing that explains one wait. It rises only with progress: calls that
// hang behind the wait would otherwise explain it for as long as they kept coming.
type Backlog struct {
	Queueing time.Duration
	progress time.Time
}

// Update takes the present queueing, and the time of the latest progress.
func (b *Backlog) Update(queueing time.Duration, progress time.Time) {
	if progress.After(b.progress) || queueing < b.Queueing {
		*b = Backlog{queueing, Latest(progress, b.progress)}
	}
}

func (l *Load) counter(class rpc.Class) *atomic.Int64 {
	if class.Bulk() {
		return &l.bulk
	}
	return &l.small
}

// observeBulk rises at once and falls slowly.
func (l *Load) observeBulk(took time.Duration, beside int64) {
	cost := l.bulkCost.Load()
	l.bulkCost.Store(min(max(int64(took)/max(beside, 1), cost-cost/8), int64(timing.MaxBulkCost)))
}

// TimerRan measures how far the client is behind, from a timer that was due at the given time. A timer's
// goroutine runs ahead of the others, so it first lets those run, among which are the readers of the connections.
func (l *Load) TimerRan(due time.Time) {
	runtime.Gosched()
	now := time.Now()
	late := min(now.Sub(due), timing.MaxLag)
	if late > timing.MinLag && 2*late > l.Lagging(now) {
		l.lag.Store(&backoff.Decaying{Value: late, Set: now})
	}
}
