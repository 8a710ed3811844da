package balancer

import (
	"time"

	"github.com/outrigger/outrigger/health"
)

const (
	// unpinAfter is how long the pinned member may be in doubt before the others are dialed.
	unpinAfter = 40 * time.Millisecond
	// repinAfter is how long a member must be healthy before the others are hung up.
	repinAfter = time.Second
)

// pin is the state of a pool under the [Pinned] policy. It is guarded by pool.publishing.
type pin struct {
	conn *Conn
	// sound is whether conn is healthy, as the timer was last told.
	sound bool
	timer *time.Timer
}

// narrow leaves one healthy candidate in a new view, and books the dialing or
// hanging up of the others.
func (p *Pool) narrow(v *View) {
	pin := p.pin
	if pin.conn != nil {
		// Mere suspicion does not move the pin, but calls go elsewhere meanwhile.
		if m, listed := v.Member(pin.conn); !listed || m.State.Out() && len(v.healthy) > 0 {
			pin.conn = nil
		}
	}
	var sound bool
	if len(v.healthy) > 0 {
		chosen := v.healthy[v.home(p.homeTurn(), v.healthy)]
		for _, c := range v.healthy {
			if c.conn == pin.conn {
				chosen = c
			}
		}
		if pin.conn == nil {
			pin.conn, pin.sound = chosen.conn, false
		}
		v.healthy, sound = []Candidate{chosen}, chosen.conn == pin.conn
	}
	switch {
	case sound && (!pin.sound || len(v.connected) > 1):
		pin.timer.Reset(repinAfter)
	case !sound && pin.sound:
		pin.timer.Reset(unpinAfter)
	}
	pin.sound = sound
}

// applyPin holds the pinned connection alone while it is sound, and all of them otherwise.
func (p *Pool) applyPin() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.publishing.Lock()
	keep, sound := p.pin.conn, p.pin.sound
	p.publishing.Unlock()
	if p.ctx.Err() != nil {
		return
	}
	for _, c := range *p.conns.Load() {
		m, _ := p.View().Member(c)
		switch {
		case sound && c != keep && c.subConn != nil:
			c.hangUp()
			c.Rest()
		case !sound && m.State == health.Standby:
			c.dial()
		}
	}
}
