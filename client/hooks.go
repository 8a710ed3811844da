package client

import (
	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
)

// Hooks receive what the client does, on a goroutine of their own. A slow hook never
// blocks a call. Any may be nil.
type Hooks struct {
	// StateChanged receives the latest snapshot after a change. One that is slow skips
	// those in between. It is how a program that only watches tells a quiet cluster
	// from a dead one: Quorum becomes [health.Lost] within 5 s.
	StateChanged func(health.Snapshot)
}

// WithHooks installs hooks.
func WithHooks(h Hooks) Option {
	return func(s *settings) error {
		s.hooks = h
		return nil
	}
}

// follow runs the hooks until the pool closes. Closing does not wait for a hook,
// which may itself be the one that closes the client.
func (h Hooks) follow(pool *balancer.Pool) {
	if h.StateChanged == nil {
		return
	}
	go func() {
		for {
			v := pool.View()
			if pool.Started() {
				h.StateChanged(v.Snapshot)
			}
			select {
			case <-v.Changed():
			case <-pool.Context().Done():
				return
			}
		}
	}()
}
