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
	if m.State != Healthy && c.cleared(m) {
		c.admit(now, m)
	}
	// Only a member with quorum can be trusted to name the leader.
	if s := &m.status; m.State == Healthy && s.leader != 0 {
		if s.term >= c.term && !s.sent.Before(c.leaderUnsure) {
			c.term, c.leader, c.leaderUnsure = s.term, s.leader, time.Time{}
		}
		s.leader = 0
	}
}

func (c *machine) cleared(m *member) bool {
	if m.proven.IsZero() || m.proven.Before(m.doubt.owed) {
		return false
	}
	if !m.parole.serving {
		return true
	}
	if since := m.parole.promptSince; !since.IsZero() && m.proven.Sub(since) >= m.parole.length {
		return true
	}
	// Probation is a luxury when no other member can serve.
	return !c.anyHealthy() && !m.proven.Before(c.question())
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
	if m.State == Healthy && m.read.inFlight && !m.proven.After(m.read.sent) &&
		c.reached(now, m.read.sent.Add(c.probePatience(m))) {
		c.suspect(now, m, m.read.sent, "a probe is overdue")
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
	if due, ok := c.verdictDue(m); ok && !rival.Before(due) {
		c.eject(now, m)
	}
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
func (c *machine) verdictDue(m *member) (time.Time, bool) {
	if m.doubt.rivaled.IsZero() || m.doubt.probed.IsZero() {
		return time.Time{}, false
	}
	return latest(m.doubt.rivaled, m.doubt.probed).Add(c.grace(m)), true
}

func (c *machine) eject(now time.Time, m *member) {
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
		*p = parole{serving: true, length: firstProbation}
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
		c.quorum = Proven
		return
	}
	if c.quorum == Proven {
		c.unproven = now
	}
	switch {
	case !c.reached(now, c.unproven.Add(stalledAfter)):
		c.quorum = InDoubt
	case !c.reached(now, c.unproven.Add(lostAfter)):
		c.quorum = Stalled
	default:
		c.quorum = Lost
	}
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
