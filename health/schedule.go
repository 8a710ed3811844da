package health

import (
	"slices"
	"time"
)

const (
	// streamInterval is how stale the proof of a member that carries streams may get.
	streamInterval = 450 * time.Millisecond
	// probationInterval paces the probes of a member that is proving itself. With the
	// time that each may take, it leaves no room for a stall that would eject it again.
	probationInterval = 75 * time.Millisecond
	// statusInterval paces the local questions to a member that proves nothing.
	statusInterval = time.Second
	// bystanderInterval paces the probes of learners and foreign endpoints.
	bystanderInterval = 5 * time.Second
	// maxRedialWait bounds the wait between redials in search of a better member.
	maxRedialWait = 10 * time.Second
	// maxProbeBackoff bounds the wait after probes that fail at once.
	maxProbeBackoff = time.Second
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
	// redial replaces the member's connection.
	redial
)

type order struct {
	member *member
	action action
}

// probeTrack follows one kind of probe on one connection. One is in flight at most.
type probeTrack struct {
	// shared is whether the probe in flight may be answered by a [Group].
	inFlight, shared bool
	sent, done       time.Time
	last             answer
	// took is how long the latest successful probe took.
	took     time.Duration
	failures int
	// pause is the jittered wait before the next probe, once drawn.
	pause time.Duration
	// leader and term are a status answer that waits for its member to prove quorum.
	leader, term uint64
}

func (p *probeTrack) start(now time.Time) {
	p.inFlight, p.shared, p.sent, p.pause, p.leader = true, false, now, 0, 0
}

func (p *probeTrack) finish(now time.Time, a answer) {
	p.inFlight, p.done, p.last = false, now, a
	if p.failures++; a == success {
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
		if c.dropConnection(now, m) {
			m.Redials++
			orders = append(orders, order{m, redial})
			continue
		}
		if !m.read.inFlight && c.wantsRead(now, m) && c.rested(now, &m.read) {
			m.read.start(now)
			if m.onTrial() && m.doubt.probed.IsZero() {
				m.doubt.probed = now
			}
			orders = append(orders, order{m, probeRead})
		} else if m.read.inFlight && m.onTrial() && m.doubt.probed.IsZero() {
			m.doubt.probed = now
		}
		if !m.status.inFlight && c.wantsStatus(now, m) && c.rested(now, &m.status) {
			m.status.start(now)
			orders = append(orders, order{m, probeStatus})
		}
		if m.sizeWanted && !m.list.inFlight && m.list.last != success && c.rested(now, &m.list) {
			m.list.start(now)
			orders = append(orders, order{m, probeList})
		}
		if !m.ping.inFlight && c.wantsPing(now, m) {
			m.ping.start(now)
			orders = append(orders, order{m, probePing})
		}
	}
	if len(orders) > 0 {
		c.reached(now, now.Add(overdueFloor)) // to time what has just gone out
	}
	return orders
}

// rested backs off after failed probes. News of a new leader is worth one at once.
func (c *machine) rested(now time.Time, p *probeTrack) bool {
	if p.failures == 0 || p.last == newLeader && p.failures < 4 {
		return true
	}
	return c.paused(now, p, min(overdueFloor<<min(p.failures-1, 8), maxProbeBackoff))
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
		return c.bystanderDue(now, &m.read)
	case m.read.last == success && !m.proven.Before(m.doubt.owed):
		// It has proof, and waits out its probation or the choice of a cluster.
		return c.paused(now, &m.read, probationInterval)
	}
	return c.reached(now, m.doubt.probeAt)
}

// bystanderDue is slow, to keep a quiet client quiet, unless calls have nowhere else to go.
func (c *machine) bystanderDue(now time.Time, p *probeTrack) bool {
	if c.quorum >= Stalled {
		return c.paused(now, p, statusInterval)
	}
	return c.reached(now, p.done.Add(bystanderInterval))
}

// wantsProof says whether a healthy member is to be probed: on request, for the
// sake of its streams, or as the rival of one in doubt.
func (c *machine) wantsProof(now time.Time, m *member) bool {
	if m.proven.Before(m.wanted) ||
		m.streams > 0 && c.reached(now, m.proven.Add(streamInterval)) ||
		c.idleInterval > 0 && c.reached(now, m.proven.Add(c.idleInterval)) {
		return true
	}
	for _, other := range c.members {
		if c.unsettled(other) && c.reached(now, other.doubt.probeAt) {
			return true
		}
		if !other.onTrial() {
			continue
		}
		rival := c.rivalProof(other)
		if other.doubt.rivaled.IsZero() && c.reached(now, other.doubt.raised.Add(stalledAfter)) && rival.Before(other.doubt.raised) {
			return true
		}
		if due, ok := c.verdictDue(other); ok && c.reached(now, due) && rival.Before(due) {
			return true
		}
	}
	return false
}

// routine reports whether a probe of m is only for the sake of its streams, with no doubt about anyone.
func (c *machine) routine(m *member) bool {
	return m.State == Healthy && m.streams > 0 && c.quorum == Proven && !m.proven.Before(m.wanted) &&
		!slices.ContainsFunc(c.members, (*member).onTrial)
}

func (c *machine) wantsStatus(now time.Time, m *member) bool {
	switch {
	case !m.identified || m.status.sent.Before(m.statusWanted):
		return true
	case m.State == Healthy:
		if m != c.writer || c.leaderUnsure.IsZero() {
			return false
		}
		return m.status.sent.Before(c.leaderUnsure) || c.paused(now, &m.status, probationInterval)
	case m.State == Foreign:
		return c.bystanderDue(now, &m.status)
	case m.State == Learner || m.read.last == success && !m.read.inFlight:
		return false
	case m.onTrial() && m.status.sent.Before(m.doubt.raised):
		// The answer only names the cause, so a hiccup is not worth the question.
		return !m.doubt.probed.IsZero() && c.reached(now, m.doubt.probed.Add(graceFloor/2))
	}
	return c.reached(now, m.read.sent.Add(graceFloor/2)) && c.paused(now, &m.status, statusInterval)
}

func (c *machine) wantsPing(now time.Time, m *member) bool {
	return m.State != Healthy && (m.status.inFlight || m.read.inFlight) &&
		c.reached(now, latest(latest(m.answered, m.ping.done), latest(m.doubt.raised, m.doubt.owed)).Add(pingAfter))
}

// dropConnection gives up a connection that another might better, and reports whether it did.
func (c *machine) dropConnection(now time.Time, m *member) bool {
	switch {
	case m.State == Healthy:
		return false
	case m.ping.inFlight && c.reached(now, latest(m.ping.sent, m.answered).Add(pingTimeout+2*m.Latency)):
		// Nothing passes. TCP's own backoff could keep it dark for minutes after the network has healed.
		m.Silences++
		c.disconnected(now, m, "stopped answering altogether")
		return true
	case c.mayFrontOthers(m) && c.reached(now, latest(m.connectedAt, m.doubt.raised).Add(c.redialWait(m))):
		m.fruitless++
		m.connected, m.parole.promptSince = false, time.Time{}
		if !m.State.Out() {
			m.State, m.Reason = Connecting, "cannot prove quorum; dialing again in case another member answers"
		}
		return true
	}
	return false
}

// mayFrontOthers reports whether a new connection to the endpoint might reach another
// member. With fewer than three endpoints, a load balancer is likely.
func (c *machine) mayFrontOthers(m *member) bool {
	recovering := !m.parole.promptSince.IsZero()
	return !recovering && (m.roving || !m.hearsay && c.voters() < 3 && !c.anyHealthy())
}

// redialWait grows after a few tries, since the endpoint may be one member after all.
func (c *machine) redialWait(m *member) time.Duration {
	wait := graceFloor + 4*m.patience
	if m.State == Foreign && m.fruitless < soleStreak {
		return wait // each connection is a vote on whether the cluster was restored
	}
	return min(wait<<min(max(m.fruitless-2, 0), 6), maxRedialWait)
}
