package health

import (
	"fmt"
	"time"
)

const (
	silentReason      = "answers nothing while another member proves quorum"
	partitionedReason = "cut off from its peers: answers, but cannot prove quorum while another member can"
)

// acquit gives a member the state that its own answers have earned.
func (c *machine) acquit(now time.Time, m *member) {
	switch {
	case !m.connected || !m.identified:
		return
	case !c.belongs(m):
		if c.cluster.id != 0 {
			m.State, m.Reason = Foreign, fmt.Sprintf("answers for cluster %x, not %x", m.ClusterID, c.cluster.id)
		} else {
			m.State, m.Reason = Connecting, fmt.Sprintf("answers for cluster %x, which no majority of the endpoints does", m.ClusterID)
		}
		m.doubt = doubt{}
		return
	case m.learner:
		m.State, m.Reason, m.doubt = Learner, "does not vote", doubt{}
		return
	case m.State == Learner || m.State == Foreign || m.State == Connecting && m.doubt.raised.IsZero():
		m.State, m.Reason, m.doubt = Connecting, "has not proven quorum yet", doubt{raised: now, owed: m.connectedAt, routine: true}
	}
	switch {
	case m.State == Healthy || !c.cleared(m):
	case c.lateTooOften(now, m):
		c.eject(now, m, lateProbation)
		m.State, m.Reason = Slow, "answers in fits, as over a link that loses packets"
	default:
		c.admit(now, m)
	}
	// Only a member with quorum can be trusted to name the leader.
	if s := &m.status; m.State == Healthy && s.leader != 0 {
		// Its term can be stale, after a snapshot, but not its leader once it has proven quorum.
		current := s.term >= c.term || !c.leaderUnsure.IsZero() && m.proven.After(c.leaderUnsure)
		if current && !s.sent.Before(c.leaderUnsure) {
			c.term, c.leader, c.leaderUnsure = max(c.term, s.term), s.leader, time.Time{}
		}
		s.leader = 0
	}
}

func (c *machine) cleared(m *member) bool {
	if proof := m.proof(m.doubt); proof.IsZero() || proof.Before(m.doubt.owed) {
		return false
	}
	if !m.parole.serving {
		return true
	}
	if since := m.parole.promptSince; !since.IsZero() && m.readProven.Sub(since) >= m.parole.length {
		return true
	}
	// Probation is a luxury when no other member can serve.
	return !c.anyHealthy() && !m.proven.Before(c.question())
}

// lateTooOften counts a suspect that has answered well behind a rival, outside an election.
func (c *machine) lateTooOften(now time.Time, m *member) bool {
	d := m.doubt
	if m.State != Suspect || d.rivaled.IsZero() || d.rivaled.Sub(d.raised) >= stalledAfter || c.rivalProof(m).IsZero() {
		return false
	}
	behind := now.Sub(latest(d.rivaled, m.flow.receivingUntil())) - m.flow.sending - c.allowance(m)
	if behind < lateAfter+c.grace(m)-graceFloor {
		return false
	}
	if now.Sub(m.lateAt) > lateWindow {
		m.late = 0
	}
	m.late, m.lateAt = m.late+1, now
	return d.ofWriter || m.late >= maxLate
}

func (c *machine) admit(now time.Time, m *member) {
	if m.parole.serving {
		m.parole = parole{length: m.parole.length, returned: now}
	}
	if m.State == Suspect && !m.doubt.probed.IsZero() && now.Sub(m.doubt.raised) < 2*stalledAfter && m.doubt.probed.After(c.slackGrown) {
		c.slack, c.slackGrown = min(max(2*c.currentSlack(now), overdueFloor), maxSlack), now
	}
	if m.doubt.failure && m.State == Suspect && m.read.last == success && now.Sub(m.doubt.raised) < stalledAfter {
		m.excused = now
	}
	m.State, m.Reason, m.doubt, m.hearsay, m.fruitless = Healthy, "", doubt{}, false, 0
}

// convict compares a member with its rivals.
func (c *machine) convict(now time.Time, m *member) {
	if !m.connected {
		return
	}
	if c.probeOverdue(now, m) {
		c.suspect(now, m, doubt{owed: m.read.sent, ofReads: true}, "a probe is overdue")
	}
	if !m.onTrial() {
		return
	}
	rival := c.rivalProof(m)
	if m.doubt.rivaled.IsZero() && !rival.Before(m.doubt.raised) {
		m.doubt.rivaled = now
	}
	// The verdict takes a second proof, sent after the grace. A pause of the whole
	// cluster, or of this process, then convicts nobody.
	if due, ok := c.verdictDue(now, m); ok && !rival.Before(due) {
		c.eject(now, m, firstProbation)
	}
}

func (c *machine) probeOverdue(now time.Time, m *member) bool {
	p := &m.read
	if m.State != Healthy || !p.inFlight || m.readProven.After(p.sent) {
		return false
	}
	if p.queued {
		return m.flow.owed && c.streamsStuck(now, m)
	}
	if m.Proxy && p.repeats < 2 {
		return false // it says nothing of the member behind the next call
	}
	return c.reached(now, c.waitingSince(now, m, p).Add(c.probePatience(m)+c.allowance(m)))
}

// awaits returns the send time from which a proof by m would change a verdict, if any would.
func (c *machine) awaits(m *member, question time.Time) (time.Time, bool) {
	switch {
	case m.State == Suspect:
		return m.doubt.owed, true
	case c.quorum != Proven:
		return question, true
	case m.State == Healthy && m.proven.Before(m.wanted):
		return m.wanted, true
	}
	return time.Time{}, false
}

// probePatience is how long a healthy member's probe may take before it is overdue.
func (c *machine) probePatience(m *member) time.Duration {
	switch {
	case m.read.shared:
		return max(m.patience, sharedPatience)
	case m.streams > 0 || m.proven.Before(m.wanted) || m.read.sent.Sub(m.read.done) > maxProbePatience:
		return m.patience // something waits on this probe, or the last is long past
	}
	// When all members are slow, each overdue probe would set off another round of them.
	quickest := m.read.took
	for _, other := range c.members {
		if other.read.took > 0 {
			quickest = min(quickest, other.read.took)
		}
	}
	return max(m.patience, min(2*quickest, maxProbePatience))
}

// onTrial reports whether the member owes proof and is not out yet.
func (m *member) onTrial() bool {
	if m.State == Connecting && m.parole.serving && !m.parole.promptSince.IsZero() {
		return false
	}
	return m.connected && (m.State == Suspect || m.State == Connecting) && !m.doubt.raised.IsZero()
}

// verdictDue times the grace from the first rival answer. Timing it from the
// latest would put the verdict off for as long as rivals keep answering.
func (c *machine) verdictDue(now time.Time, m *member) (time.Time, bool) {
	if m.doubt.rivaled.IsZero() || m.doubt.probed.IsZero() || m.read.queued {
		return time.Time{}, false
	}
	since := latest(m.doubt.rivaled, m.doubt.probed)
	return since.Add(c.grace(m) + c.excuse(now, m, since)), true
}

func (c *machine) eject(now time.Time, m *member, probation time.Duration) {
	m.Faults++
	m.State, m.Reason = Silent, silentReason
	if m.identified && m.answered.After(m.doubt.probed) {
		m.State, m.Reason = Partitioned, partitionedReason
	}
	switch p := &m.parole; {
	case p.serving:
	case !p.returned.IsZero() && now.Sub(p.returned) < max(relapseWindow, p.length):
		*p = parole{serving: true, length: min(max(2*p.length, relapseProbation), maxProbation)}
	default:
		*p = parole{serving: true, length: probation}
	}
}

// grace is how much later than its rivals a member may answer.
func (c *machine) grace(m *member) time.Duration {
	usual := m.Latency
	for _, other := range c.members {
		if other.State == Healthy {
			usual = max(usual, other.Latency)
		}
	}
	return graceFloor + 2*usual
}

// rivalProof is the send time of the latest proof by a healthy member other than m.
func (c *machine) rivalProof(m *member) (proof time.Time) {
	for _, other := range c.members {
		if other != m && other.State == Healthy {
			proof = latest(proof, other.proven)
		}
	}
	return proof
}

// unsettled reports whether the doubt about m may be a doubt about the leader.
func (c *machine) unsettled(m *member) bool {
	return !m.doubt.raised.IsZero() && !m.doubt.routine && c.rivalProof(m).Before(m.doubt.raised)
}

// question is when the latest open doubt was raised. Quorum is proven by a request sent since.
func (c *machine) question() (raised time.Time) {
	for _, m := range c.members {
		if !m.doubt.routine {
			raised = latest(raised, m.doubt.raised)
		}
	}
	return raised
}

func (c *machine) anyHealthy() bool { return !c.rivalProof(nil).IsZero() }

func (c *machine) gradeQuorum(now time.Time) {
	if c.anyHealthy() && !c.rivalProof(nil).Before(c.question()) {
		if c.quorum >= Stalled {
			// Probes that are denied carry no term, so an election can pass unannounced.
			c.leader, c.leaderUnsure = 0, now
		}
		if c.quorum != Proven {
			c.regained = now
		}
		c.quorum = Proven
		return
	}
	if c.quorum == Proven {
		c.unproven = now
	}
	switch since := c.unproven.Add(c.proofDelay(now)); {
	case c.quorum < Stalled && !c.reached(now, since.Add(stalledAfter)):
		c.quorum = InDoubt
	case c.quorum < Lost && !c.reached(now, since.Add(lostAfter)):
		c.quorum = Stalled
	default:
		c.quorum = Lost
	}
}

// proofDelay is how long a proof may take for the distance, and for the client's own doing.
func (c *machine) proofDelay(now time.Time) (delay time.Duration) {
	for _, m := range c.members {
		if m.connected && !m.State.Out() && !m.read.queued {
			delay = max(delay, 2*m.Latency+c.excuse(now, m, c.unproven))
		}
	}
	return delay
}

// chooseWriter prefers the leader. Failing that it keeps to one member whose proof
// is fresh, so that a sick follower has the least chance to swallow a write.
func (c *machine) chooseWriter() {
	if c.quorum != Proven {
		c.writer = nil
		return
	}
	var freshest, kept *member
	for _, m := range c.members {
		switch {
		case m.State != Healthy:
			continue
		case m.ID != 0 && m.ID == c.leader:
			c.writer = m
			return
		case m == c.writer && c.leaderUnsure.IsZero():
			kept = m
		}
		if freshest == nil || m.proven.After(freshest.proven) {
			freshest = m
		}
	}
	if c.writer = kept; kept == nil {
		c.writer = freshest
	}
}
