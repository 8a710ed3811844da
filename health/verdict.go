package health

import (
	"cmp"
	"fmt"
	"time"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/timing"
)

// maxLate is how often a suspect may answer late before it is out. The member that takes the
// writes is out at the first, since writes cannot be hedged.
const maxLate = 3

// applyAnswers gives a member the state that its own answers have earned.
func (c *machine) applyAnswers(now time.Time, m *member) {
	switch {
	case !m.known():
		return
	case !c.belongs(m) && c.cluster.id != 0:
		m.becomeForeign(c.cluster.id)
		return
	case !c.belongs(m):
		m.becomeConnecting(fmt.Sprintf("answers for cluster %x, which no majority of the endpoints does", m.ClusterID), doubt{})
		return
	case m.learner:
		m.becomeLearner()
		return
	case m.State == Learner || m.State == Foreign || m.State == Connecting && m.doubt.raised.IsZero():
		m.becomeConnecting("has not proven quorum yet", doubt{raised: now, owed: m.connectedAt, routine: true})
	}
	switch {
	case m.State == Healthy || !c.hasProvenItself(m):
	case c.lateTooOften(now, m):
		m.becomeEjected(now, oftenLate, timing.LateRecovery)
	default:
		c.noteFalseAlarm(now, m)
		m.becomeHealthy(now)
	}
	// Only a member with quorum can be trusted to name the leader.
	if s := &m.status; m.State == Healthy && s.leader != 0 {
		// Its term can be stale, after a snapshot, but not its leader once it has proven quorum.
		current := s.term >= c.term || !c.leaderUnsure.IsZero() && m.proven.After(c.leaderUnsure)
		if current && !s.sent.Before(c.leaderUnsure) {
			c.learnLeader(s.leader, s.term)
		}
		s.leader = 0
	}
}

func (c *machine) hasProvenItself(m *member) bool {
	if proof := m.proof(m.doubt); proof.IsZero() || proof.Before(m.doubt.owed) {
		return false
	}
	if !m.ejection.active {
		return true
	}
	if since := m.ejection.promptSince; !since.IsZero() && m.readProven.Sub(since) >= m.ejection.recovery {
		return true
	}
	// The run is waived when no other member can serve.
	return !c.anyHealthy() && !m.proven.Before(c.lastDoubt())
}

// lateTooOften counts a suspect that has answered well behind a peer, outside an election.
func (c *machine) lateTooOften(now time.Time, m *member) bool {
	d := m.doubt
	if m.State != Suspect || d.peerProved.IsZero() || d.peerProved.Sub(d.raised) >= timing.QuorumStalled || c.peerProof(m).IsZero() {
		return false
	}
	behind := now.Sub(evidence.Latest(d.peerProved, m.flow.ReceivingUntil())) - m.flow.Sending - c.allowance(m)
	if behind < timing.Late+c.grace(m)-timing.MinGrace {
		return false
	}
	if now.Sub(m.lateAt) > timing.LateWindow {
		m.late = 0
	}
	m.late, m.lateAt = m.late+1, now
	return d.ofWriter || m.late >= maxLate
}

// noteFalseAlarm makes the next doubt cheaper, if a suspect has cleared this one at once.
func (c *machine) noteFalseAlarm(now time.Time, m *member) {
	if m.State != Suspect {
		return
	}
	lasted := now.Sub(m.doubt.raised)
	if lasted < 2*timing.QuorumStalled && m.doubt.probed.After(c.probeDelay.Set) {
		last := c.probeDelay.At(now, timing.ProbeDelayHalfLife)
		c.probeDelay = backoff.Decaying{Value: backoff.Next(last, timing.MinOverdue, timing.MaxProbeDelay), Set: now}
	}
	if lasted < timing.QuorumStalled && m.doubt.failure && m.read.last == success {
		m.disproved = now
	}
}

// compareWithPeers ejects a member that owes proof while others give it.
func (c *machine) compareWithPeers(now time.Time, m *member) {
	if !m.connected {
		return
	}
	if c.probeOverdue(now, m) {
		c.suspect(now, m, doubt{owed: m.read.sent, ofReads: true}, "a probe is overdue")
	}
	if !m.owesProof() {
		return
	}
	peer := c.peerProof(m)
	if m.doubt.peerProved.IsZero() && !peer.Before(m.doubt.raised) {
		m.doubt.peerProved = now
	}
	// The verdict takes a second proof, sent after the grace. A pause of the whole
	// cluster, or of this process, then ejects nobody.
	if due, ok := c.verdictDue(now, m); ok && !peer.Before(due) {
		cause := answersNothing
		if m.identified && m.answered.After(m.doubt.probed) {
			cause = cutOff
		}
		m.becomeEjected(now, cause, timing.Recovery)
	}
}

func (c *machine) probeOverdue(now time.Time, m *member) bool {
	p := &m.read
	if m.State != Healthy || !p.inFlight || m.readProven.After(p.sent) {
		return false
	}
	if p.queued {
		return m.flow.Owed && c.streamsStuck(now, m)
	}
	if m.Proxy && p.repeats < 2 {
		return false // it says nothing of the member behind the next call
	}
	return c.reached(now, c.waitingSince(now, m, p).Add(c.probePatience(m)+c.allowance(m)))
}

// awaits returns the send time from which a proof by m would change a verdict, if any would.
func (c *machine) awaits(m *member, lastDoubt time.Time) (time.Time, bool) {
	switch {
	case m.State == Suspect:
		return m.doubt.owed, true
	case c.quorum != Proven:
		return lastDoubt, true
	case m.State == Healthy && m.proven.Before(m.wanted):
		return m.wanted, true
	}
	return time.Time{}, false
}

// probePatience is how long a healthy member's probe may take before it is overdue.
func (c *machine) probePatience(m *member) time.Duration {
	switch {
	case m.read.shared:
		return max(m.patience, timing.SharedProbePatience)
	case m.streams > 0 || m.proven.Before(m.wanted) || m.read.sent.Sub(m.read.done) > timing.MaxProbePatience:
		return m.patience // something waits on this probe, or the last is long past
	}
	// When all members are slow, each overdue probe would set off another round of them.
	quickest := m.read.took
	for _, other := range c.members {
		if other.read.took > 0 {
			quickest = min(quickest, other.read.took)
		}
	}
	return max(m.patience, min(2*quickest, timing.MaxProbePatience))
}

// owesProof reports whether the member owes proof and is not out yet.
func (m *member) owesProof() bool {
	if m.State == Connecting && m.ejection.active && !m.ejection.promptSince.IsZero() {
		return false
	}
	return m.connected && (m.State == Suspect || m.State == Connecting) && !m.doubt.raised.IsZero()
}

// verdictDue times the grace from a peer's first answer. Timing it from the
// latest would put the verdict off for as long as peers keep answering.
func (c *machine) verdictDue(now time.Time, m *member) (time.Time, bool) {
	if m.doubt.peerProved.IsZero() || m.doubt.probed.IsZero() || m.read.queued {
		return time.Time{}, false
	}
	since := evidence.Latest(m.doubt.peerProved, m.doubt.probed)
	return since.Add(c.grace(m) + c.ownDelay(now, m, since)), true
}

// grace is how much later than its peers a member may answer.
func (c *machine) grace(m *member) time.Duration {
	usual := m.Latency
	for _, other := range c.members {
		if other.State == Healthy {
			usual = max(usual, other.Latency)
		}
	}
	return timing.MinGrace + 2*usual
}

// peerProof is the send time of the latest proof by a healthy member other than m.
func (c *machine) peerProof(m *member) (proof time.Time) {
	for _, other := range c.members {
		if other != m && other.State == Healthy {
			proof = evidence.Latest(proof, other.proven)
		}
	}
	return proof
}

// mayDoubtLeader reports whether the doubt about m may be a doubt about the leader.
func (c *machine) mayDoubtLeader(m *member) bool {
	return !m.doubt.raised.IsZero() && !m.doubt.routine && c.peerProof(m).Before(m.doubt.raised)
}

// lastDoubt is when the latest open doubt was raised. Quorum is proven by a request sent since.
func (c *machine) lastDoubt() (raised time.Time) {
	for _, m := range c.members {
		if !m.doubt.routine {
			raised = evidence.Latest(raised, m.doubt.raised)
		}
	}
	return raised
}

func (c *machine) anyHealthy() bool { return !c.peerProof(nil).IsZero() }

func (c *machine) gradeQuorum(now time.Time) {
	if c.anyHealthy() && !c.peerProof(nil).Before(c.lastDoubt()) {
		c.becomeProven(now)
	} else {
		c.becomeUnproven(now)
	}
}

// proofDelay is how long a proof may take for the distance, and for the client's own doing.
func (c *machine) proofDelay(now time.Time) (delay time.Duration) {
	for _, m := range c.members {
		if m.connected && !m.State.Out() && !m.read.queued {
			delay = max(delay, 2*m.Latency+c.ownDelay(now, m, c.unproven))
		}
	}
	return delay
}

// chooseWriter prefers the leader. Failing that it keeps to one member whose proof
// is fresh, so that a sick follower has the least chance to lose a write.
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
	c.writer = cmp.Or(kept, freshest)
}
