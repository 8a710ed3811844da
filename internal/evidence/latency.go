package evidence

import (
	"sync/atomic"
	"time"

	"github.com/outrigger/outrigger/internal/timing"
)

// Latency is a smoothed mean and deviation, as in TCP's retransmission timer.
// Concurrent updates may lose a sample, which an estimate can afford.
type Latency struct {
	mean, deviation, peak atomic.Int64
	// samples counts up to 2.
	samples atomic.Int32
}

// Usual is the mean.
func (l *Latency) Usual() time.Duration { return time.Duration(l.mean.Load()) }

// slowest is about the longest of the last hundred samples, or 0.
func (l *Latency) slowest() time.Duration { return time.Duration(l.peak.Load()) }

// Limit is the duration beyond which a call is overdue.
func (l *Latency) Limit() time.Duration {
	return max(timing.MinOverdue, time.Duration(2*l.mean.Load()+4*l.deviation.Load()))
}

// Guess stands in for the mean until there is a sample.
func (l *Latency) Guess(d time.Duration) {
	if l.samples.Load() == 0 {
		l.mean.Store(int64(max(min(d, timing.MaxFirstSample), 1)))
	}
}

// Observe caps the sample, so that one stall does not blunt the next detection.
func (l *Latency) Observe(took, ceiling time.Duration) {
	peak := l.peak.Load()
	l.peak.Store(max(int64(took), peak-peak/128, 1))
	sample, mean, deviation := int64(max(min(took, ceiling), 1)), l.mean.Load(), l.deviation.Load()
	switch samples := l.samples.Load(); {
	case samples == 0:
		l.samples.Store(1)
		l.mean.Store(int64(max(min(took, timing.MaxFirstSample), 1)))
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
