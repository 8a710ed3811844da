package health

import "time"

const (
	// A member that has answered nothing for pingAfter is pinged. If its connection then
	// delivers no byte for pingTimeout, that is presumed dead.
	pingAfter   = time.Second
	pingTimeout = 2 * time.Second
	// maxRetransmit is the longest that TCP waits before it tries a silent path again.
	maxRetransmit = 2 * time.Minute
	// maxRedialWait bounds the wait between dials in search of a better member.
	maxRedialWait = 10 * time.Second
	// firstReadWait is how long a member that names a leader gets for the first read. Its peers
	// may be far away, and one that is cut off stops naming a leader within this time.
	firstReadWait = 2 * time.Second
)

const deadReason = "stopped answering altogether"

// reconnection says what is to be done about m's connection, if anything.
func (c *machine) reconnection(now time.Time, m *member) (action, bool) {
	c.noteDeath(now, m)
	switch {
	case m.State == Healthy:
		racing := m.racing
		m.racing = false
		return dropSpares, racing
	case !m.dead.IsZero() && c.othersOutlive(now, m):
		m.Silences++
		c.disconnected(now, m, deadReason)
		return redial, true
	case !m.dead.IsZero() && !m.racing:
		// Nobody is to blame, but TCP's own backoff could keep it dark long after the network has healed.
		m.racing = true
		return dialBeside, true
	case !c.mayFrontOthers(m) || m.read.queued || !c.reached(now, c.redialDue(now, m)):
		return 0, false
	}
	m.fruitless++
	m.dialed = now
	if !m.identified || c.belongs(m) {
		m.racing = true
		return dialBeside, true
	}
	m.connected, m.parole.promptSince = false, time.Time{}
	return redial, true
}

func (c *machine) noteDeath(now time.Time, m *member) {
	heard := latest(m.answered, m.flow.heard, m.flow.receivingUntil())
	switch {
	case m.State == Healthy || heard.After(m.dead) && !m.dead.IsZero():
		m.dead = time.Time{}
	case !m.dead.IsZero() || !m.ping.inFlight:
	case m.ping.queued:
		if c.streamsStuck(now, m) {
			m.dead = now
		}
	case c.reached(now, latest(m.ping.left.at, heard).Add(pingTimeout+2*m.Latency+m.flow.sending+c.allowance(m))):
		m.dead = now
	}
}

// streamsStuck reports whether probes have waited for a stream, with no byte arriving, for
// longer than a live member takes over the calls that hold them all.
func (c *machine) streamsStuck(now time.Time, m *member) bool {
	return c.reached(now, latest(m.read.sent, m.flow.heard).Add(probeTimeout+m.flow.sending+c.allowance(m)))
}

// othersOutlive reports whether another member has proven quorum since m's connection was
// found dead. After an outage of them all, m first gets as long again for TCP to resume.
func (c *machine) othersOutlive(now time.Time, m *member) bool {
	return c.quorum == Proven && !c.rivalProof(m).Before(m.dead) && c.reached(now, c.regained.Add(min(c.regained.Sub(c.unproven), maxRetransmit)))
}

// mayFrontOthers reports whether a new connection to the endpoint might reach another
// member. With fewer than three endpoints, a load balancer is likely.
func (c *machine) mayFrontOthers(m *member) bool {
	recovering := !m.parole.promptSince.IsZero()
	return !recovering && (m.roving || !m.hearsay && c.voters() < 3 && !c.anyHealthy())
}

// redialDue recedes after a few tries, since the endpoint may be one member after all.
func (c *machine) redialDue(now time.Time, m *member) time.Time {
	since, wait := latest(m.connectedAt, m.doubt.raised, m.dialed), graceFloor+4*m.patience
	switch {
	case m.State == Foreign && m.fruitless < soleStreak:
		return since.Add(wait) // each connection is a vote on whether the cluster was restored
	case m.proven.IsZero() && m.identified && !m.leaderless && c.belongs(m):
		wait = max(wait, firstReadWait)
	}
	return since.Add(min(wait<<min(max(m.fruitless-2, 0), 6), maxRedialWait) + c.excuse(now, m, since))
}

// silenceLeft is how long the calls on a dead connection get once a new one has been made.
func (*machine) silenceLeft(now time.Time, m *member) time.Duration {
	if m.dead.IsZero() {
		return notDead
	}
	return min(max(now.Sub(m.doubt.raised), pingAfter+pingTimeout), maxRetransmit)
}
