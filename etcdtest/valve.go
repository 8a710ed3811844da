package etcdtest

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
)

const (
	packetSize = 1460
	// retransmitAfter is TCP's shortest timeout. It doubles for each further loss.
	retransmitAfter = 200 * time.Millisecond
)

// A valve sets how bytes flow in one direction, for any number of connections.
type valve struct {
	current atomic.Pointer[flow]
	// taken counts the bytes that senders have put in.
	taken atomic.Int64

	mu sync.Mutex
	// free is when the link will have sent all that it has taken.
	free time.Time
}

// A flow is one immutable setting of a valve.
type flow struct {
	// held keeps bytes back rather than dropping them. That is what packet
	// loss looks like above TCP: silence, then everything at once.
	held  bool
	delay time.Duration
	// rate, if set, is in bytes a second, and queue is how many bytes of a connection wait for it.
	rate, queue int
	loss        float64
	replaced    chan struct{}
}

func (f *flow) open() bool { return !f.held && f.delay == 0 && f.rate == 0 && f.loss == 0 }

// chunkSize is how many bytes arrive together: a packet, or 2 ms of a faster link.
func (f *flow) chunkSize() int {
	switch {
	case f.loss > 0:
		return packetSize
	case f.rate > 0:
		return max(packetSize, f.rate/500)
	}
	return maxQueued
}

// backlogLimit is where a lane starts to push back on its sender.
func (f *flow) backlogLimit() int {
	if f.rate == 0 {
		return maxQueued
	}
	return f.queue + int(float64(f.rate)*f.delay.Seconds())
}

func newValve() *valve {
	v := &valve{}
	v.current.Store(&flow{replaced: make(chan struct{})})
	return v
}

// departure returns when n more bytes will have left. All connections share one queue.
func (v *valve) departure(f *flow, n int) time.Time {
	at := time.Now()
	if f.rate > 0 {
		v.mu.Lock()
		if v.free.After(at) {
			at = v.free
		}
		at = at.Add(time.Duration(n) * time.Second / time.Duration(f.rate))
		v.free = at
		v.mu.Unlock()
	}
	for wait := retransmitAfter; rand.Float64() < f.loss; wait *= 2 {
		at = at.Add(wait)
	}
	return at
}

func (v *valve) hold(held bool) { v.change(func(f *flow) { f.held = held }) }

func (v *valve) delay(d time.Duration) { v.change(func(f *flow) { f.delay = d }) }

func (v *valve) change(edit func(*flow)) {
	for {
		old := v.current.Load()
		next := *old
		next.replaced = make(chan struct{})
		edit(&next)
		if v.current.CompareAndSwap(old, &next) {
			close(old.replaced)
			return
		}
	}
}
