package health

import (
	"time"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/timing"
)

// This file carries out what the machine asks for. It all starts under the monitor's lock.

func (m *Monitor) carryOut(now time.Time, o order) {
	e := m.endpoints[o.member]
	switch o.action {
	case redial:
		silentFor := evidence.NotDead
		if o.member.State == Unreachable {
			silentFor = 0
		}
		e.retireConn(now, silentFor)
		m.work.Go(e.dialer.Redial)
	case dialBeside:
		m.work.Go(e.dialer.DialBeside)
	case dropSpares:
		m.work.Go(e.dialer.DropSpares)
	default:
		m.probe(now, e, o)
	}
}

func (m *Monitor) probe(now time.Time, e *endpoint, o order) {
	conn, member := e.conn, o.member
	track := member.track(o.action)
	track.left, track.queued = conn.link.Mark(now), true
	left := func(at evidence.Mark) {
		m.mu.Lock()
		if e.conn == conn && track.sent.Equal(now) {
			track.left, track.queued = at, false
		}
		m.mu.Unlock()
		if at.At.Sub(now) > timing.MinOverdue/2 { // the wake-up that was to time it may have passed
			m.review()
		}
	}
	send := func() report { return e.send(conn, o, left) }
	if m.group != nil && o.action == probeRead && m.machine.routine(member) {
		alone, key := send, groupKey{member.Endpoint, member.ClusterID, member.ID}
		track.shared, track.queued = true, false
		own, patience := !now.Before(e.ownProbeDue), m.machine.probePatience(member)
		send = func() report { return m.group.read(conn.ctx, key, own, patience, alone) }
	}
	m.work.Go(func() {
		r := send()
		m.update(func(c *machine, done time.Time) {
			// Of a probe that another has superseded, only a success is news.
			if e.conn == conn && (track.inFlight && track.sent.Equal(now) || r.answer == success) {
				e.timeProbe(done, o.action, r)
				c.probeDone(done, member, o.action, r)
				e.collect()
			}
		})
	})
}

func (e *endpoint) timeProbe(now time.Time, a action, r report) {
	took, timed := now.Sub(r.sent), r.answer == success && !r.borrowed && !e.member.State.Out()
	switch {
	case a == probeStatus && timed:
		e.evidence.GuessLatency(took)
	case a == probeRead && timed:
		e.evidence.ProbeAnswered(took)
	}
	if a == probeRead && r.answer == success {
		e.evidence.RecordProof(r.sent, true)
		if !r.borrowed {
			e.ownProbeDue = now.Add(backoff.Jitter(timing.OwnProbe, 0.5))
		}
	}
}
