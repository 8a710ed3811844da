package client

import (
	"sync"
	"time"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/retry"
)

const (
	// maxQueuedEvents is how far a slow hook may fall behind before events are dropped.
	maxQueuedEvents = 1 << 14
	// eventDelay lets events gather, so that a call does not pay for waking a goroutine.
	eventDelay = 20 * time.Millisecond
)

// Hooks receive what the client does, on goroutines of their own. A slow hook never
// blocks a call, nor Close. Any may be nil.
type Hooks struct {
	// StateChanged receives the latest snapshot after a change. One that is slow skips
	// those in between. It is how a program that only watches tells a quiet cluster
	// from a dead one: Quorum becomes [health.Lost] within 5 s.
	StateChanged func(health.Snapshot)
	// Event receives calls, attempts, hedges, held writes, unknown outcomes and stream
	// moves, one at a time and in order, some 20 ms later.
	Event func(retry.Event)
	// EventsDropped receives how many were dropped because Event was 16,384 behind.
	EventsDropped func(count int)
}

// WithHooks installs hooks, beside any that other options have.
func WithHooks(h Hooks) Option {
	return func(s *settings) error {
		s.hooks = append(s.hooks, h)
		return nil
	}
}

// observerFor returns what feeds the Event hooks, or nil if there is none. All connections
// of a client must share it, or a hook would run once for each at the same time.
func observerFor(all []Hooks) func(retry.Event) {
	var queues []*eventQueue
	for _, h := range all {
		if h.Event != nil {
			queues = append(queues, &eventQueue{hooks: h})
		}
	}
	if queues == nil {
		return nil
	}
	return func(e retry.Event) {
		for _, q := range queues {
			q.add(e)
		}
	}
}

// followState runs a hook until the pool closes. Closing does not wait for the hook,
// which may itself be the one that closes.
func followState(hook func(health.Snapshot), pool *balancer.Pool) {
	for {
		v := pool.View()
		if pool.Started() {
			hook(v.Clone())
		}
		select {
		case <-v.Changed():
		case <-pool.Context().Done():
			return
		}
	}
}

// eventQueue has a goroutine only while it has events.
type eventQueue struct {
	hooks Hooks

	mu       sync.Mutex
	events   []retry.Event
	dropped  int
	draining bool
}

func (q *eventQueue) add(e retry.Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.events) >= maxQueuedEvents {
		q.dropped++
		return
	}
	if q.events = append(q.events, e); !q.draining {
		q.draining = true
		time.AfterFunc(eventDelay, q.drain)
	}
}

func (q *eventQueue) drain() {
	for {
		q.mu.Lock()
		events, dropped := q.events, q.dropped
		q.events, q.dropped, q.draining = nil, 0, len(events) > 0
		q.mu.Unlock()
		if len(events) == 0 {
			return
		}
		for _, e := range events {
			q.hooks.Event(e)
		}
		if dropped > 0 && q.hooks.EventsDropped != nil {
			q.hooks.EventsDropped(dropped)
		}
	}
}
