package evidence

import (
	"sync/atomic"
	"time"

	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

const (
	// firstWindow is how many bytes of writes a connection takes before its rate is known.
	// It is HTTP/2's initial window.
	firstWindow = 64 << 10
	// largeWrite is the size from which a write waits for the link, more than for the cluster.
	largeWrite = 16 << 10
)

// Link counts the traffic of one connection to an endpoint. It takes no lock.
type Link struct {
	epoch time.Time

	received, written      atomic.Int64
	heard, large           instant
	midMessage, unfinished atomic.Bool
	// answered is the send time of the youngest answered request, before which delivered bytes were written.
	answered  instant
	delivered atomic.Int64
	// classes has, for each class of call, that send time and when the latest answer came.
	classes [rpc.Classes]struct{ sent, arrived instant }

	// outstanding counts the bytes of the calls in flight, and calls those calls.
	outstanding, calls atomic.Int64
	// rate is how many bytes of writes a second get answered, or 0. quickestWrite is a time.Duration.
	rate, quickestWrite atomic.Int64
	streamLimit         atomic.Int64

	// retired is when the endpoint left the connection, and silentFor how long it may stay silent from then.
	retired   instant
	silentFor atomic.Int64
}

// Received reports bytes that have arrived. large is whether some belong to a large message.
func (l *Link) Received(n int, large bool, a Arrival) {
	now := time.Now()
	l.received.Add(int64(n))
	l.heard.raise(l.epoch, now)
	if large {
		l.large.raise(l.epoch, now)
	}
	l.midMessage.Store(a.MidMessage)
	l.unfinished.Store(a.Unfinished)
}

// Written reports bytes that were handed to the network.
func (l *Link) Written(n int) { l.written.Add(int64(n)) }

// LimitStreams reports how many calls and streams the server takes at once.
func (l *Link) LimitStreams(limit uint32) { l.streamLimit.Store(int64(limit)) }

// Outstanding is the size in bytes of the calls in flight.
func (l *Link) Outstanding() int64 { return l.outstanding.Load() }

// Backlogged reports whether a further write would queue behind the client's own.
func (l *Link) Backlogged() bool {
	if limit := l.streamLimit.Load(); limit > 0 && l.calls.Load() >= limit {
		return true
	}
	outstanding, rate := l.outstanding.Load(), l.rate.Load()
	if outstanding < FewBytes || rate == 0 {
		return outstanding >= firstWindow
	}
	limit := timing.WriteQueue
	if calls := l.calls.Load(); calls > 1 && outstanding >= calls*largeWrite {
		limit = timing.LargeWriteQueue
	}
	return transferTime(outstanding, rate) > limit+time.Duration(l.quickestWrite.Load())*5/4
}

// ReceivedLargeSince reports whether a part of a large message has arrived after t.
func (l *Link) ReceivedLargeSince(t time.Time) bool { return l.large.load(l.epoch).After(t) }

// Retired reports whether the endpoint has left the connection, whose calls may still finish.
func (l *Link) Retired() bool { return l.retired.Load() != 0 }

// LostAt returns when to stop waiting on a retired connection, unless it delivers something
// first. dead is whether it was retired for delivering nothing, and still does.
func (l *Link) LostAt() (at time.Time, dead bool) {
	retired, heard := l.retired.load(l.epoch), l.heard.load(l.epoch)
	if silentFor := l.silentFor.Load(); silentFor >= 0 && heard.Before(retired) {
		return retired.Add(time.Duration(silentFor)), true
	}
	return Latest(retired, heard).Add(timing.RetiredSilence), false
}

// NotDead is the time that a link which was not found dead may stay silent.
const NotDead time.Duration = -1

// Retire records that the endpoint has left the connection, which may then stay silent for the given time.
func (l *Link) Retire(now time.Time, silentFor time.Duration) {
	l.silentFor.Store(int64(silentFor))
	l.retired.raise(l.epoch, now)
}

// Mark notes that a request leaves now.
func (l *Link) Mark(now time.Time) Mark { return Mark{now, l.received.Load(), l.written.Load()} }

// Flow returns what has passed so far.
func (l *Link) Flow() Flow {
	return Flow{
		Received: l.received.Load(), Heard: l.heard.load(l.epoch), Large: l.large.load(l.epoch),
		MidMessage: l.midMessage.Load(), Unfinished: l.unfinished.Load(),
		Owed:     l.calls.Load() > 0,
		Answered: l.answered.load(l.epoch), Sending: l.sendingTime(min(l.written.Load()-l.delivered.Load(), l.outstanding.Load())),
	}
}

// sendingTime is ample for n bytes to reach the member.
func (l *Link) sendingTime(n int64) time.Duration {
	if n < FewBytes {
		return 0
	}
	return transferTime(n, max(l.rate.Load()/2, slowestLink))
}

// Answered records that a request of the given size has been there and back, and so have the bytes written before it.
func (l *Link) Answered(left Mark, size int64) {
	l.answered.raise(l.epoch, left.At)
	storeMax(&l.delivered, left.written+size)
}

// observeWrite learns the rate from a write that found ahead bytes in flight, its own included.
func (l *Link) observeWrite(ahead int64, took time.Duration) {
	took = max(took, time.Microsecond)
	if quickest := l.quickestWrite.Load(); quickest == 0 || int64(took) < quickest {
		l.quickestWrite.Store(int64(took))
	}
	if ahead < FewBytes {
		return
	}
	sample, rate := int64(float64(ahead)/took.Seconds()), l.rate.Load()
	if rate != 0 {
		sample = rate + (sample-rate)/8
	}
	l.rate.Store(max(sample, 1))
}

func transferTime(bytes, rate int64) time.Duration {
	return time.Duration(float64(bytes) / float64(rate) * float64(time.Second))
}

// instant is a time that only moves forward, kept as an offset from an epoch. Its zero value is never.
type instant struct{ atomic.Int64 }

func (i *instant) raise(epoch, t time.Time) { storeMax(&i.Int64, int64(t.Sub(epoch))+1) }

func (i *instant) load(epoch time.Time) time.Time {
	if offset := i.Load(); offset != 0 {
		return epoch.Add(time.Duration(offset - 1))
	}
	return time.Time{}
}

// since reports whether the instant is t or later.
func (i *instant) since(epoch, t time.Time) bool {
	offset := i.Load()
	return offset != 0 && offset > int64(t.Sub(epoch))
}

func storeMax(v *atomic.Int64, n int64) {
	for old := v.Load(); n > old && !v.CompareAndSwap(old, n); old = v.Load() {
	}
}
