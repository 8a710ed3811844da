package balancer

import (
	"slices"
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
	// settled is set once others have been hung up for conn's sake. Until then the pin
	// follows the pool's home, or a whole fleet would take the first member to answer.
	settled bool
	// sound is whether conn is healthy, and booked whether the timer is running.
	sound, booked bool
	timer         *time.Timer
}

func (pin *pin) book(after time.Duration) {
	pin.booked = true
	pin.timer.Reset(after)
}

// narrow leaves one healthy candidate in a new view, and books the dialing or
// hanging up of the others.
func (p *Pool) narrow(v *View) {
	pin := p.pin
	before, wasSound := pin.conn, pin.sound
	if pin.settled {
		// Mere suspicion does not move the pin, but calls go elsewhere meanwhile.
		m, listed := v.Member(pin.conn)
		pin.settled = listed && (!m.State.Out() || len(v.healthy) == 0)
	}
	if pin.sound = false; len(v.healthy) > 0 {
		chosen := v.healthy[v.home(p.homeTurn(), v.healthy)]
		if !pin.settled {
			pin.conn = chosen.conn
		}
		// v.healthy may list the same member under another URL.
		i := slices.IndexFunc(v.connected, func(c Candidate) bool { return c.conn == pin.conn })
		if m, _ := v.Member(pin.conn); i >= 0 && m.State == health.Healthy {
			chosen, pin.sound = v.connected[i], true
		}
		v.healthy = []Candidate{chosen}
	}
	switch {
	case !pin.sound:
		if wasSound {
			pin.book(unpinAfter)
		}
	case !wasSound || pin.conn != before:
		pin.book(repinAfter)
	case !pin.booked && slices.ContainsFunc(v.Members, func(m health.Member) bool { return m.Endpoint != pin.conn.name && m.State != health.Standby }):
		pin.book(repinAfter)
	}
}

// applyPin holds the pinned connection alone while it is sound, and all of them otherwise.
func (p *Pool) applyPin() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return
	}
	p.publishing.Lock()
	keep, sound := p.pin.conn, p.pin.sound
	p.pin.booked, p.pin.settled = false, p.pin.settled || sound
	p.publishing.Unlock()

	var busy bool
	for _, c := range *p.conns.Load() {
		switch {
		case !sound && c.current == nil && !c.unresolved:
			c.dial()
		case !sound || c == keep || c.current == nil:
		case c.InFlight.Load() > 0:
			busy = true // unprobed, its calls could wait for ever on a dead member
		default:
			c.hangUp()
			c.Rest()
		}
	}
	p.publishing.Lock()
	defer p.publishing.Unlock()
	if busy && !p.pin.booked {
		p.pin.book(repinAfter)
	}
}
