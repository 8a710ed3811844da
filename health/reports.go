package health

import (
	"time"

	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

// header is the part of a reply that says who answered.
type header struct {
	cluster, member, term uint64
	revision              int64
}

// answer is how far a probe got.
type answer uint8

const (
	// noAnswer: the probe timed out, or its connection broke.
	noAnswer answer = iota
	// refusal: the member responded, but could not do what was asked.
	refusal
	// newLeader: the member failed the read because it learned of a new leader.
	newLeader
	// success: the read proved quorum, or the member told its status.
	success
)

// report is the result of one probe.
type report struct {
	answer answer
	sent   time.Time
	header header
	// borrowed reports are of another monitor's probe.
	borrowed bool
	// learner and leaderless are what the member says of itself.
	learner, leaderless bool
	// leader and version come from the status probe, if it was allowed.
	leader  uint64
	version string
	// members counts those in the member list, if that was asked for and allowed.
	members int
	// shape is that of a padded probe.
	shape rpc.Shape
}

func (c *machine) connected(now time.Time, m *member) {
	d := doubt{raised: now, routine: true}
	if c.mayDoubtLeader(m) { // that still holds the writes
		d = m.doubt
	}
	d.owed, d.probed, d.peerProved = now, time.Time{}, time.Time{}
	m.becomeConnected(now, d)
}

func (c *machine) disconnected(now time.Time, m *member, reason string) {
	if m.connected {
		m.Faults++
		c.suspect(now, m, doubt{owed: now}, reason)
		m.doubt.probeAt = now
	}
	m.becomeUnreachable(reason)
}

// suspect puts a healthy member in doubt, unless it has the proof that would clear that.
func (c *machine) suspect(now time.Time, m *member, d doubt, reason string) {
	if m.State != Healthy || m.proof(d).After(d.owed) {
		return
	}
	d.raised, d.probeAt, d.ofWriter = now, evidence.Latest(d.probeAt, now), m == c.writer
	m.becomeSuspect(reason, d)
}

// proof is the send time of the latest proof of the kind that d asks for. A write that
// succeeds says nothing of reads.
func (m *member) proof(d doubt) time.Time {
	if d.ofReads {
		return m.readProven
	}
	return m.proven
}

func (c *machine) overdue(now time.Time, m *member, sent time.Time, read bool) {
	c.suspect(now, m, doubt{owed: sent, ofReads: read, probeAt: now.Add(c.probeDelay.At(now, timing.ProbeDelayHalfLife))}, "a call is overdue")
}

// failed ignores a member that a probe has just shown not to be at fault, unless it admits to one. An
// overloaded cluster would otherwise get a round of probes for every error.
func (c *machine) failed(now time.Time, m *member, reason string, admitted bool) {
	if m.State == Healthy && (admitted || now.Sub(m.disproved) >= timing.DisprovedFor) {
		c.suspect(now, m, doubt{owed: now, failure: true}, reason)
	}
}

// heard takes in the header of a reply. Only a term that came with proof of quorum
// counts: a member that is cut off can raise its own.
func (c *machine) heard(now time.Time, m *member, h header, provesQuorum bool) {
	if h.cluster != 0 && m.identified {
		c.learnCluster(m, h.cluster)
	}
	if h.member != 0 && !m.Proxy {
		if m.identified && m.ID != 0 && m.ID != h.member {
			m.Proxy, m.ID = true, 0
		} else if m.identified {
			m.ID = h.member
		}
	}
	if h.term != 0 {
		m.Term, m.Revision = h.term, h.revision
	}
	if provesQuorum && h.term > c.term && c.belongs(m) {
		c.forgetLeader(now, h.term)
	}
}

func (c *machine) probeDone(now time.Time, m *member, a action, r report) {
	switch a {
	case probeRead:
		c.readDone(now, m, r)
	case probeStatus:
		c.statusDone(now, m, r)
	case probePing:
		c.pingDone(now, m, r)
	case probeList:
		c.listDone(now, m, r)
	default:
		c.paddedDone(now, m, r)
	}
}

func (c *machine) readDone(now time.Time, m *member, r report) {
	took := now.Sub(r.sent) - c.ownDelay(now, m, r.sent)
	m.read.finish(now, r.answer)
	if r.answer != noAnswer {
		m.answered = now
	}
	if r.answer != success {
		m.Faults++
		m.ejection.interrupt()
		m.learner = m.learner || r.learner
		c.suspect(now, m, doubt{owed: now, ofReads: true}, "a probe failed")
		return
	}
	m.learner, m.leaderless = false, false
	m.proven, m.readProven = evidence.Latest(m.proven, r.sent), evidence.Latest(m.readProven, r.sent)
	c.heard(now, m, r.header, true)

	switch {
	case m.ejection.active && took > c.grace(m)-timing.MinGrace/2:
		if !m.ejection.promptSince.IsZero() { // it answers in fits
			m.ejection.recovery = max(m.ejection.recovery, timing.LateRecovery)
		}
		m.ejection.interrupt()
		m.ejection.late++
		if m.ejection.late > 1 && m.State.ejected() {
			m.reclassify(alwaysLate)
		}
	case m.ejection.active && m.ejection.promptSince.IsZero():
		m.ejection.promptSince = r.sent
	}
}

func (c *machine) statusDone(now time.Time, m *member, r report) {
	m.status.finish(now, r.answer)
	if r.answer == noAnswer {
		return
	}
	m.answered = now
	if r.answer != success {
		return
	}
	if !m.identified {
		c.identify(now, m, r.header)
	}
	m.learner, m.leaderless = r.learner, r.leaderless
	if r.version != "" {
		m.Version = r.version
	}
	c.heard(now, m, r.header, false)

	if m.State == Silent && now.Sub(r.sent) <= c.grace(m) && m.read.failing(now, c.grace(m)) {
		m.reclassify(cutOff)
	}
	if r.leader != 0 {
		m.status.leader, m.status.term = r.leader, r.header.term
	}
	if m.State == Healthy && !r.sent.Before(c.leaderUnsure) && r.version == "" {
		c.leaderUnsure = time.Time{} // status is off limits, so asking again is no use
	}
}

func (c *machine) identify(now time.Time, m *member, h header) {
	if m.ID != 0 && h.member != 0 && m.ID != h.member {
		// Another member owes nothing for the faults of the last.
		m.loadBalanced, m.ejection = true, ejection{}
	}
	if h.cluster != 0 && h.cluster == m.ClusterID {
		m.streak++
	}
	m.ID, m.identified, m.voted = h.member, true, true
	c.cluster.voteCast(now)
}

func (c *machine) pingDone(now time.Time, m *member, r report) {
	m.ping.finish(now, r.answer)
	if r.answer != noAnswer && m.State.ejected() && m.answered.Before(r.sent) && m.status.failing(now, timing.PingAfter+c.grace(m)) {
		m.reclassify(storageStalled)
	}
}

func (*machine) listDone(now time.Time, m *member, r report) {
	m.list.finish(now, r.answer)
	m.clusterSize = r.members
}
