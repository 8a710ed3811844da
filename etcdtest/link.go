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

// A link is one direction of a network path. It sets how bytes pass, for any number of connections.
type link struct {
	current atomic.Pointer[linkSettings]
	// taken counts the bytes that senders have put in.
	taken atomic.Int64

	mu sync.Mutex
	// free is when the link will have sent all that it has taken.
	free time.Time
}

// linkSettings are those of a link at one time. They never change.
type linkSettings struct {
	// held keeps bytes back rather than dropping them. That is what packet
	// loss looks like above TCP: silence, then everything at once.
	held  bool
	delay time.Duration
	// rate, if set, is in bytes a second, and queue is how many bytes of a connection wait for it.
	rate, queue int
	loss        float64
	replaced    chan struct{}
}

func (s *linkSettings) open() bool { return !s.held && s.delay == 0 && s.rate == 0 && s.loss == 0 }

// chunkSize is how many bytes arrive together: a packet, or 2 ms of a faster link.
func (s *linkSettings) chunkSize() int {
	switch {
	case s.loss > 0:
		return packetSize
	case s.rate > 0:
		return max(packetSize, s.rate/500)
	}
	return maxQueued
}

// backlogLimit is where a pipe starts to push back on its sender.
func (s *linkSettings) backlogLimit() int {
	if s.rate == 0 {
		return maxQueued
	}
	return s.queue + int(float64(s.rate)*s.delay.Seconds())
}

func newLink() *link {
	l := &link{}
	l.current.Store(&linkSettings{replaced: make(chan struct{})})
	return l
}

// departure returns when n more bytes will have left. All connections share one queue.
func (l *link) departure(s *linkSettings, n int) time.Time {
	at := time.Now()
	if s.rate > 0 {
		l.mu.Lock()
		if l.free.After(at) {
			at = l.free
		}
		at = at.Add(time.Duration(n) * time.Second / time.Duration(s.rate))
		l.free = at
		l.mu.Unlock()
	}
	for wait := retransmitAfter; wait < time.Hour && rand.Float64() < s.loss; wait *= 2 {
		at = at.Add(wait)
	}
	return at
}

func (l *link) hold(held bool) { l.change(func(s *linkSettings) { s.held = held }) }

func (l *link) delay(d time.Duration) { l.change(func(s *linkSettings) { s.delay = d }) }

func (l *link) change(edit func(*linkSettings)) {
	for {
		old := l.current.Load()
		next := *old
		next.replaced = make(chan struct{})
		edit(&next)
		if l.current.CompareAndSwap(old, &next) {
			close(old.replaced)
			return
		}
	}
}
