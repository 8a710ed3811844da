package health

import (
	"sync/atomic"
	"time"
)

// maxFirstSample bounds a sample that nothing can be compared with. It may include an election.
const maxFirstSample = time.Second

// latency is a smoothed mean and deviation, as in TCP's retransmission timer.
// Concurrent updates may lose a sample, which an estimate can afford.
type latency struct {
	mean, deviation, peak atomic.Int64
	// samples counts up to 2.
	samples atomic.Int32
}

func (l *latency) usual() time.Duration { return time.Duration(l.mean.Load()) }

// slowest is about the longest of the last hundred samples, or 0.
func (l *latency) slowest() time.Duration { return time.Duration(l.peak.Load()) }

// limit is the duration beyond which a call is overdue.
func (l *latency) limit() time.Duration {
	return max(overdueFloor, time.Duration(2*l.mean.Load()+4*l.deviation.Load()))
}

// guess stands in for the mean until there is a sample.
func (l *latency) guess(d time.Duration) {
	if l.samples.Load() == 0 {
		l.mean.Store(int64(max(min(d, maxFirstSample), 1)))
	}
}

// observe caps the sample, so that one stall does not blunt the next detection.
func (l *latency) observe(took, ceiling time.Duration) {
	peak := l.peak.Load()
	l.peak.Store(max(int64(took), peak-peak/128, 1))
	sample, mean, deviation := int64(max(min(took, ceiling), 1)), l.mean.Load(), l.deviation.Load()
	switch samples := l.samples.Load(); {
	case samples == 0:
		l.samples.Store(1)
		l.mean.Store(int64(max(min(took, maxFirstSample), 1)))
	case samples == 1:
		l.samples.Store(2)
		l.mean.Store(min(mean, sample))
	case sample < mean/8: // a burst is over
		l.mean.Store(mean / 2)
		l.deviation.Store(deviation / 2)
	default:
		l.deviation.Store(deviation + (max(sample-mean, mean-sample)-deviation)/8)
		l.mean.Store(mean + (sample-mean)/16)
	}
}
