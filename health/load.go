package health

import (
	"sync/atomic"
	"time"
)

const (
	// smallCallCost is about what one small call in flight can add to the wait for any other.
	smallCallCost = 100 * time.Microsecond
	// The same for a bulk call is measured. It is firstBulkCost until then, and maxBulkCost at most.
	firstBulkCost, maxBulkCost = 50 * time.Millisecond, 250 * time.Millisecond
	// maxLag bounds what one late timer counts for: a long pause is over when it is noticed.
	maxLag = time.Second
	// loadHalfLife is how fast a lag, or the wake of a burst, ceases to count.
	loadHalfLife = 500 * time.Millisecond
)

// load is how busy the client keeps the cluster and itself. All members share it, since
// each applies every write.
type load struct {
	small, bulk atomic.Int64
	bulkCost    atomic.Int64
	lag         atomic.Pointer[fading]
}

// queueing is how much later than usual any answer may come for the calls in flight.
func (l *load) queueing() time.Duration {
	return time.Duration(l.small.Load())*smallCallCost + time.Duration(l.bulk.Load()*l.bulkCost.Load())
}

// lagging is the same for a client that runs behind.
func (l *load) lagging(now time.Time) time.Duration {
	if lag := l.lag.Load(); lag != nil {
		return 2 * lag.at(now)
	}
	return 0
}

// backlog is the queueing that excuses one wait. It rises only with progress: calls that
// hang behind the wait would otherwise excuse it for as long as they kept coming.
type backlog struct {
	queueing time.Duration
	progress time.Time
}

func (b *backlog) update(queueing time.Duration, progress time.Time) {
	if progress.After(b.progress) || queueing < b.queueing {
		*b = backlog{queueing, latest(progress, b.progress)}
	}
}

func (l *load) counter(class Class) *atomic.Int64 {
	if class.Bulk() {
		return &l.bulk
	}
	return &l.small
}

// observeBulk rises at once and falls slowly.
func (l *load) observeBulk(took time.Duration, beside int64) {
	cost := l.bulkCost.Load()
	l.bulkCost.Store(min(max(int64(took)/max(beside, 1), cost-cost/8), int64(maxBulkCost)))
}

// late records that a timer of the client's ran that much after it was due.
func (l *load) late(now time.Time, by time.Duration) {
	by = min(by, maxLag)
	if old := l.lag.Load(); by > overdueFloor/5 && (old == nil || by > old.at(now)) {
		l.lag.Store(&fading{by, now})
	}
}

// fading is a duration that halves every loadHalfLife.
type fading struct {
	peak time.Duration
	set  time.Time
}

func (f fading) at(now time.Time) time.Duration {
	return f.peak >> min(max(now.Sub(f.set), 0)/loadHalfLife, 62)
}
