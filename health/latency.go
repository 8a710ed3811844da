package health

import (
	"sync/atomic"
	"time"
)

// Class groups calls whose durations are comparable.
type Class uint8

const (
	// SmallRead is a read of single keys or of metadata.
	SmallRead Class = iota
	// SmallWrite is a small request that goes through Raft.
	SmallWrite
	// Bulk is a call whose duration says more about its size than about the member.
	Bulk
	classes
)

// latency is a smoothed mean and deviation, as in TCP's retransmission timer.
// Concurrent updates may lose a sample, which an estimate can afford.
type latency struct{ mean, deviation atomic.Int64 }

func (l *latency) usual() time.Duration { return time.Duration(l.mean.Load()) }

// limit is the duration beyond which a call is overdue.
func (l *latency) limit() time.Duration {
	return max(overdueFloor, time.Duration(2*l.mean.Load()+4*l.deviation.Load()))
}

// observe caps the sample, so that one stall does not blunt the next detection.
func (l *latency) observe(took, ceiling time.Duration) {
	sample, mean := int64(max(min(took, ceiling), 1)), l.mean.Load()
	if mean == 0 {
		l.mean.Store(sample)
		return
	}
	deviation := l.deviation.Load()
	l.deviation.Store(deviation + (max(sample-mean, mean-sample)-deviation)/8)
	l.mean.Store(mean + (sample-mean)/16)
}
