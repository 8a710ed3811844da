package client

import (
	"time"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/queue"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/retry"
)

// maxQueuedEvents is how far a slow hook may fall behind before events are dropped.
const maxQueuedEvents = 1 << 14

// Hooks receive what the client does, on goroutines of their own. A slow hook never
// blocks a call, nor Close. Any may be nil.
type Hooks struct {
	// StateChanged receives the latest snapshot after a change. One that is slow skips
	// those in between. It is how a program that only watches tells a quiet cluster
	// from a dead one: Quorum becomes [health.Lost] within 5 s, or 7 s if its watches have long been quiet.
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
	var queues []*queue.Queue[retry.Event]
	for _, h := range all {
		if h.Event != nil {
			queues = append(queues, &queue.Queue[retry.Event]{
				Limit: maxQueuedEvents, Deliver: h.Event, Dropped: h.EventsDropped,
				Start: func(drain func()) { time.AfterFunc(timing.EventDelay, drain) },
			})
		}
	}
	if queues == nil {
		return nil
	}
	return func(e retry.Event) {
		for _, q := range queues {
			q.Add(e)
		}
	}
}

// followState runs a hook until the pool closes. Closing does not wait for the hook,
// which may itself be the one that closes.
func followState(hook func(health.Snapshot), p *pool.Pool) {
	for {
		v := p.View()
		if p.Started() {
			hook(v.Clone())
		}
		select {
		case <-v.Changed():
		case <-p.Context().Done():
			return
		}
	}
}
