package cluster

import (
	"sync/atomic"
	"time"
)

// A valve sets how bytes flow in one direction, for any number of connections.
type valve struct {
	current atomic.Pointer[flow]
}

// A flow is one immutable setting of a valve.
type flow struct {
	// held keeps bytes back rather than dropping them. That is what packet
	// loss looks like above TCP: silence, then everything at once.
	held     bool
	delay    time.Duration
	replaced chan struct{}
}

func newValve() *valve {
	v := &valve{}
	v.current.Store(&flow{replaced: make(chan struct{})})
	return v
}

func (v *valve) hold(held bool) { v.change(func(f *flow) { f.held = held }) }

func (v *valve) delay(d time.Duration) { v.change(func(f *flow) { f.delay = d }) }

func (v *valve) change(edit func(*flow)) {
	for {
		old := v.current.Load()
		next := &flow{held: old.held, delay: old.delay, replaced: make(chan struct{})}
		edit(next)
		if v.current.CompareAndSwap(old, next) {
			close(old.replaced)
			return
		}
	}
}
