package health

import (
	"slices"
	"time"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

// action is something that the machine needs done.
type action uint8

const (
	// probeRead is a linearizable read: proof of quorum, and that apply keeps up.
	probeRead action = iota
	// probeStatus asks the member who it is and who leads. It needs no quorum.
	probeStatus
	// probePing is a gRPC health check, which even a member with locked storage answers.
	probePing
	// probeList asks how many members the cluster has.
	probeList
	// probePadded is a request of an avoided shape that etcd does nothing with.
	probePadded
	// redial, dialBeside and dropSpares are the methods of an [evidence.Dialer].
	redial
	dialBeside
	dropSpares
)

type order struct {
	member *member
	action action
	// shape is that of a padded probe.
	shape rpc.Shape
}

func (m *member) track(a action) *probeTrack {
	return [...]*probeTrack{&m.read, &m.status, &m.ping, &m.list, &m.padded}[a]
}

// probeTrack follows one kind of probe on one connection. It times the latest.
type probeTrack struct {
	// shared is whether the probe in flight may be answered by a [Group].
	inFlight, shared bool
	sent, done       time.Time
	last             answer
	// queued probes have yet to get a stream, and so say nothing. left is when the others did.
	queued bool
	left   evidence.Mark
	// repeats counts the probes in a row that were superseded.
	repeats int
	// took is how long the latest successful probe took.
	took     time.Duration
	failures int
	// pause is the jittered wait before the next probe, once drawn.
	pause time.Duration
	// leader and term are a status answer that waits for its member to prove quorum.
	leader, term uint64
}

func (p *probeTrack) start(now time.Time) {
	p.repeats++
	if !p.inFlight {
		p.repeats = 0
	}
	p.inFlight, p.shared, p.sent, p.pause, p.leader = true, false, now, 0, 0
	p.queued, p.left = false, evidence.Mark{At: now}
}

func (p *probeTrack) finish(now time.Time, a answer) {
	p.inFlight, p.queued, p.done, p.last = false, false, now, a
	p.failures++
	if a == success {
		p.failures, p.took = 0, now.Sub(p.sent)
	}
}

// failing reports whether the latest probe failed, or has been out for longer than limit.
func (p *probeTrack) failing(now time.Time, limit time.Duration) bool {
	return p.failures > 0 || p.inFlight && now.Sub(p.sent) > limit
}

func (c *machine) orders(now time.Time) (orders []order) {
	for _, m := range c.members {
		if !m.connected {
			continue
		}
		if a, ok := c.reconnection(now, m); ok {
			orders = append(orders, order{member: m, action: a})
			if a == redial {
				m.Redials++
				continue
			}
		}
		send := func(a action, shape rpc.Shape) {
			m.track(a).start(now)
			orders = append(orders, order{m, a, shape})
		}
		if c.free(now, m, &m.read) && c.wantsRead(now, m) && c.backedOff(now, &m.read) {
			send(probeRead, rpc.Shape{})
		}
		if m.read.inFlight && m.owesProof() && m.doubt.probed.IsZero() {
			m.doubt.probed = now
		}
		if c.free(now, m, &m.status) && c.wantsStatus(now, m) && c.backedOff(now, &m.status) {
			send(probeStatus, rpc.Shape{})
		}
		if m.sizeWanted && !m.list.inFlight && m.list.last != success && c.backedOff(now, &m.list) {
			send(probeList, rpc.Shape{})
		}
		if !m.ping.inFlight && c.wantsPing(now, m) {
			send(probePing, rpc.Shape{})
		}
		if d := c.reviewAvoidances(now, m); d != nil && m.State == Healthy && !m.padded.inFlight && c.backedOff(now, &m.padded) {
			send(probePadded, d.shape)
		}
	}
	if len(orders) > 0 {
		c.reached(now, now.Add(timing.MinOverdue)) // to time what has just gone out
	}
	return orders
}

// free reports whether another probe may go on a track. One in flight is enough, except
// through what may be a proxy that gives each call another member.
func (c *machine) free(now time.Time, m *member, p *probeTrack) bool {
	if !p.inFlight {
		return true
	}
	wait := m.patience
	switch {
	case p.queued || p.shared:
		return false
	case m.Proxy:
	case c.mayBeLoadBalancer(m) && m.flow.Heard.After(p.left.At):
		wait = max(2*wait, timing.MinGrace)
	default:
		return false
	}
	return c.reached(now, c.waitingSince(now, m, p).Add(backoff.Delay(wait, 256*wait, p.repeats-1)+c.allowance(m)))
}

// waitingSince is the time from which silence counts against the probe in flight.
func (*machine) waitingSince(now time.Time, m *member, p *probeTrack) time.Time {
	if p.queued {
		return now
	}
	return m.flow.WaitingSince(p.left, m.patience)
}

// ownDelay is how much of the time from since that m's read probe has waited is the client's own doing.
func (c *machine) ownDelay(now time.Time, m *member, since time.Time) time.Duration {
	ownDelay := c.allowance(m)
	if p := &m.read; p.inFlight {
		ownDelay += max(c.waitingSince(now, m, p).Sub(evidence.Latest(since, p.sent)), 0)
		if !m.flow.Overtaken(p.left, m.patience) {
			ownDelay += m.flow.Sending
		}
	}
	return ownDelay
}

// backedOff backs off after failed probes. News of a new leader is worth one at once.
func (c *machine) backedOff(now time.Time, p *probeTrack) bool {
	if p.failures == 0 || p.last == newLeader && p.failures < 4 {
		return true
	}
	return c.paused(now, p, backoff.Delay(timing.MinOverdue, timing.MaxProbeBackoff, p.failures-1))
}

func (c *machine) paused(now time.Time, p *probeTrack, wait time.Duration) bool {
	if p.pause == 0 || p.pause > 2*wait {
		p.pause = c.jitter(wait)
	}
	return c.reached(now, p.done.Add(p.pause))
}

func (c *machine) wantsRead(now time.Time, m *member) bool {
	switch {
	case m.State == Healthy:
		return c.wantsProof(now, m)
	case m.State == Foreign:
		return false
	case m.State == Learner:
		return c.unusedDue(now, &m.read)
	case m.read.last == success && !m.read.inFlight && !m.proof(m.doubt).Before(m.doubt.owed):
		// It has proof, and waits out its recovery or the choice of a cluster.
		return c.paused(now, &m.read, timing.RecoveryProbe)
	}
	return c.reached(now, m.doubt.probeAt)
}

// unusedDue is slow, to keep a quiet client quiet, unless calls have nowhere else to go.
func (c *machine) unusedDue(now time.Time, p *probeTrack) bool {
	if c.quorum >= Stalled {
		return c.paused(now, p, timing.StatusProbe)
	}
	return c.reached(now, p.done.Add(timing.UnusedProbe))
}

// wantsProof says whether a healthy member is to be probed: on request, for the
// sake of its streams, or as the peer of one in doubt.
func (c *machine) wantsProof(now time.Time, m *member) bool {
	idle := c.idleInterval > 0 && c.reached(now, m.proven.Add(c.idleInterval))
	if idle || c.streamProbeDue(now, m) || m.proven.Before(m.wanted) {
		return true
	}
	for _, other := range c.members {
		if !other.dead.IsZero() && c.peerProof(other).Before(other.dead) {
			return true
		}
		if c.mayDoubtLeader(other) && c.reached(now, other.doubt.probeAt) {
			return true
		}
		if !other.owesProof() {
			continue
		}
		peer := c.peerProof(other)
		if other.doubt.peerProved.IsZero() && c.reached(now, other.doubt.raised.Add(timing.QuorumStalled)) && peer.Before(other.doubt.raised) {
			return true
		}
		if due, ok := c.verdictDue(now, other); ok && c.reached(now, due) && peer.Before(due) {
			return true
		}
	}
	return false
}

// routine reports whether a probe of m is only for the sake of its streams, with no doubt about anyone.
func (c *machine) routine(m *member) bool {
	noDoubt := c.quorum == Proven && !slices.ContainsFunc(c.members, (*member).owesProof)
	return noDoubt && m.State == Healthy && m.streams > 0 && !m.proven.Before(m.wanted)
}

func (c *machine) wantsStatus(now time.Time, m *member) bool {
	switch {
	case !m.identified || m.status.sent.Before(m.statusWanted):
		return true
	case m.State == Healthy:
		if m != c.writer || c.leaderUnsure.IsZero() {
			return false
		}
		return m.status.sent.Before(c.leaderUnsure) || c.paused(now, &m.status, max(timing.RecoveryProbe, now.Sub(c.leaderUnsure)/2))
	case m.State == Foreign:
		return c.unusedDue(now, &m.status)
	case m.State == Learner || m.read.last == success && !m.read.inFlight:
		return false
	case m.owesProof() && m.status.sent.Before(m.doubt.raised):
		// The answer only names the cause, so a hiccup is not worth the question.
		return !m.doubt.probed.IsZero() && c.reached(now, m.doubt.probed.Add(timing.MinGrace/2))
	}
	return c.reached(now, m.read.sent.Add(timing.MinGrace/2)) && c.paused(now, &m.status, timing.StatusProbe)
}

func (c *machine) wantsPing(now time.Time, m *member) bool {
	// Only a later request can show that a probe is not behind the bytes that keep arriving.
	if p := &m.read; p.inFlight && !p.queued && !p.shared && m.flow.Received-p.left.Received >= evidence.FewBytes/4 {
		if due := p.left.At.Add(m.patience); m.ping.sent.Before(due) && !m.flow.Overtaken(p.left, m.patience) && c.reached(now, due.Add(c.allowance(m))) {
			return true
		}
	}
	return m.State != Healthy && (m.status.inFlight || m.read.inFlight) &&
		c.reached(now, evidence.Latest(m.answered, m.ping.done, m.doubt.raised, m.doubt.owed, m.flow.ReceivingUntil()).Add(timing.PingAfter))
}
