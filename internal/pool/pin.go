package pool

import (
	"slices"
	"time"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/timing"
)

// pin is the state of a pool under the pinned policy. It is guarded by pool.publishing.
type pin struct {
	conn *Conn
	// exclusive is set once others have been disconnected for conn's sake. Until then the pin
	// follows the pool's streams, or a whole fleet would take the first member to answer.
	exclusive bool
	// healthy is whether conn is healthy, and booked whether the timer is running.
	healthy, booked bool
	timer           *time.Timer
}

func (pin *pin) book(after time.Duration) {
	pin.booked = true
	pin.timer.Reset(after)
}

// narrow leaves one healthy candidate in a new view, and books the dialing or
// disconnecting of the others.
func (p *Pool) narrow(v *View) {
	pin := p.pin
	before, wasHealthy := pin.conn, pin.healthy
	if pin.exclusive {
		// Mere suspicion does not move the pin, but calls go elsewhere meanwhile.
		m, listed := v.Member(pin.conn)
		pin.exclusive = listed && (!m.State.Out() || len(v.healthy) == 0)
	}
	pin.healthy = false
	if len(v.healthy) > 0 {
		chosen := v.healthy[v.steadyIndex(p.streamTurn(), v.healthy)]
		if !pin.exclusive {
			pin.conn = chosen.Conn
		}
		// v.healthy may list the same member under another URL.
		i := slices.IndexFunc(v.connected, func(c Candidate) bool { return c.Conn == pin.conn })
		if m, _ := v.Member(pin.conn); i >= 0 && m.State == health.Healthy {
			chosen, pin.healthy = v.connected[i], true
		}
		v.healthy = []Candidate{chosen}
	}
	switch {
	case !pin.healthy:
		if wasHealthy {
			pin.book(timing.Unpin)
		}
	case !wasHealthy || pin.conn != before:
		pin.book(timing.Repin)
	case !pin.booked && slices.ContainsFunc(v.Members, func(m health.Member) bool { return m.Endpoint != pin.conn.name && m.State != health.Standby }):
		pin.book(timing.Repin)
	}
}

// applyPin holds the pinned connection alone while it is healthy, and all of them otherwise.
func (p *Pool) applyPin() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return
	}
	p.publishing.Lock()
	keep, healthy := p.pin.conn, p.pin.healthy
	p.pin.booked, p.pin.exclusive = false, p.pin.exclusive || healthy
	p.publishing.Unlock()

	var busy bool
	for _, c := range *p.conns.Load() {
		switch {
		case !healthy && !c.Transport.Dialed() && !c.unresolved:
			c.Transport.Dial()
		case !healthy || c == keep || !c.Transport.Dialed():
		case c.InFlight.Load() > 0:
			busy = true // unprobed, its calls could wait for ever on a dead member
		default:
			c.Transport.Disconnect()
			c.StandBy()
		}
	}
	p.publishing.Lock()
	defer p.publishing.Unlock()
	if busy && !p.pin.booked {
		p.pin.book(timing.Repin)
	}
}
