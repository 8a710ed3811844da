package health

import (
	"time"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/timing"
)

const deadReason = "stopped answering altogether"

// reconnection says what is to be done about m's connection, if anything.
func (c *machine) reconnection(now time.Time, m *member) (action, bool) {
	c.checkLiveness(now, m)
	switch {
	case m.State == Healthy:
		racing := m.racing
		m.racing = false
		return dropSpares, racing
	case !m.dead.IsZero() && c.peersOutlive(now, m):
		m.Silences++
		c.disconnected(now, m, deadReason)
		return redial, true
	case !m.dead.IsZero() && !m.racing:
		// Nobody is to blame, but TCP's own backoff could keep it dark long after the network has healed.
		m.racing = true
		return dialBeside, true
	case !c.mayBeLoadBalancer(m) || m.read.queued || !c.reached(now, c.redialDue(now, m)):
		return 0, false
	}
	m.failedRedials++
	m.dialed = now
	if !m.identified || c.belongs(m) {
		m.racing = true
		return dialBeside, true
	}
	m.leaveConnection()
	return redial, true
}

func (c *machine) checkLiveness(now time.Time, m *member) {
	heard := evidence.Latest(m.answered, m.flow.Heard, m.flow.ReceivingUntil())
	switch {
	case m.State == Healthy || heard.After(m.dead) && !m.dead.IsZero():
		m.dead = time.Time{}
	case !m.dead.IsZero() || !m.ping.inFlight:
	case m.ping.queued:
		if c.streamsStuck(now, m) {
			m.dead = now
		}
	case c.reached(now, evidence.Latest(m.ping.left.At, heard).Add(timing.PingTimeout+2*m.Latency+m.flow.Sending+c.allowance(m))):
		m.dead = now
	}
}

// streamsStuck reports whether probes have waited for a stream, with no byte arriving, for
// longer than a live member takes over the calls that hold them all.
func (c *machine) streamsStuck(now time.Time, m *member) bool {
	return c.reached(now, evidence.Latest(m.read.sent, m.flow.Heard).Add(timing.ProbeTimeout+m.flow.Sending+c.allowance(m)))
}

// peersOutlive reports whether another member has proven quorum since m's connection was
// found dead. After an outage of them all, m first gets as long again for TCP to resume.
func (c *machine) peersOutlive(now time.Time, m *member) bool {
	return c.quorum == Proven && !c.peerProof(m).Before(m.dead) && c.reached(now, c.regained.Add(min(c.regained.Sub(c.unproven), timing.MaxRetransmit)))
}

// mayBeLoadBalancer reports whether a new connection to the endpoint might reach another
// member. With fewer than three endpoints, a load balancer is likely.
func (c *machine) mayBeLoadBalancer(m *member) bool {
	recovering := !m.ejection.promptSince.IsZero()
	likely := !m.advertised && c.voters() < 3 && !c.anyHealthy()
	return !recovering && (m.loadBalanced || likely)
}

// redialDue recedes after a few tries, since the endpoint may be one member after all.
func (c *machine) redialDue(now time.Time, m *member) time.Time {
	since, wait := evidence.Latest(m.connectedAt, m.doubt.raised, m.dialed), timing.MinGrace+4*m.patience
	switch {
	case m.State == Foreign && m.failedRedials < soleEndpointVotes:
		return since.Add(wait) // each connection is a vote on whether the cluster was restored
	case m.proven.IsZero() && m.identified && !m.leaderless && c.belongs(m):
		wait = max(wait, timing.FirstRead)
	}
	return since.Add(backoff.Delay(wait, timing.MaxRedial, m.failedRedials-2) + c.ownDelay(now, m, since))
}

// silenceLeft is how long the calls on a dead connection get once a new one has been made.
func (m *member) silenceLeft(now time.Time) time.Duration {
	if m.dead.IsZero() {
		return evidence.NotDead
	}
	return min(max(now.Sub(m.doubt.raised), timing.PingAfter+timing.PingTimeout), timing.MaxRetransmit)
}
