package health

import (
	"fmt"
	"time"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/timing"
)

// A member's state, the quorum and the leader change only here. Each transition resets what belongs to it.

func (m *member) setState(s State, reason string) { m.State, m.Reason = s, reason }

// becomeConnected starts afresh on a new connection. An ejection outlives it.
func (m *member) becomeConnected(now time.Time, d doubt) {
	if m.connected {
		m.Redials++
	}
	m.connected, m.connectedAt, m.identified, m.Proxy = true, now, false, false
	m.read, m.status, m.ping, m.list, m.padded = probeTrack{}, probeTrack{}, probeTrack{}, probeTrack{}, probeTrack{}
	m.sizeWanted, m.racing, m.dead, m.flow = false, false, time.Time{}, evidence.Flow{}
	m.ejection.interrupt()
	m.becomeConnecting("connected, no answer yet", d)
}

func (m *member) becomeConnecting(reason string, d doubt) {
	m.doubt = d
	m.setState(Connecting, reason)
}

func (m *member) becomeHealthy(now time.Time) {
	if m.ejection.active {
		m.ejection = ejection{recovery: m.ejection.recovery, ended: now}
	}
	m.doubt, m.advertised, m.failedRedials = doubt{}, false, 0
	m.setState(Healthy, "")
}

func (m *member) becomeSuspect(reason string, d doubt) {
	m.doubt = d
	m.setState(Suspect, reason)
}

// becomeEjected puts the member out as Silent, Partitioned or Slow. It needs a longer recovery after a relapse.
func (m *member) becomeEjected(now time.Time, cause cause, recovery time.Duration) {
	m.Faults++
	if e := &m.ejection; !e.active {
		if !e.ended.IsZero() && now.Sub(e.ended) < max(timing.RelapseWindow, e.recovery) {
			recovery = backoff.Next(e.recovery, timing.FirstRelapseRecovery, timing.MaxAvoidance)
		}
		*e = ejection{active: true, recovery: recovery}
	}
	m.reclassify(cause)
}

// reclassify names the cause of an ejection, as later answers show it.
func (m *member) reclassify(cause cause) {
	switch cause {
	case answersNothing:
		m.setState(Silent, "answers nothing while another member proves quorum")
	case storageStalled:
		m.setState(Silent, "runs, but its storage answers nothing, as during a defragmentation")
	case cutOff:
		m.setState(Partitioned, "cut off from its peers: answers, but cannot prove quorum while another member can")
	case alwaysLate:
		m.setState(Slow, "answers far later than the other members")
	case oftenLate:
		m.setState(Slow, "answers in fits, as over a link that loses packets")
	}
}

// cause is why a member is ejected.
type cause uint8

const (
	answersNothing cause = iota
	storageStalled
	cutOff
	alwaysLate
	oftenLate
)

// becomeUnreachable keeps the doubt, which may hold the writes.
func (m *member) becomeUnreachable(reason string) {
	m.dead = time.Time{}
	m.leaveConnection()
	m.setState(Unreachable, reason)
}

func (m *member) leaveConnection() {
	m.connected = false
	m.ejection.interrupt()
}

func (m *member) becomeStandby() {
	m.connected, m.doubt = false, doubt{}
	m.setState(Standby, "")
}

func (m *member) becomeLearner() {
	m.doubt = doubt{}
	m.setState(Learner, "does not vote")
}

func (m *member) becomeForeign(served uint64) {
	m.doubt = doubt{}
	m.setState(Foreign, fmt.Sprintf("answers for cluster %x, not %x", m.ClusterID, served))
}

func (c *machine) becomeProven(now time.Time) {
	if c.quorum >= Stalled {
		c.forgetLeader(now, c.term) // probes that are denied carry no term, so an election can pass unannounced
	}
	if c.quorum != Proven {
		c.regained = now
	}
	c.quorum = Proven
}

// becomeUnproven grades the doubt by its age. It never gets milder until quorum is proven.
func (c *machine) becomeUnproven(now time.Time) {
	if c.quorum == Proven {
		c.unproven = now
	}
	switch since := c.unproven.Add(c.proofDelay(now)); {
	case c.quorum < Stalled && !c.reached(now, since.Add(timing.QuorumStalled)):
		c.quorum = InDoubt
	case c.quorum < Lost && !c.reached(now, since.Add(timing.QuorumLost)):
		c.quorum = Stalled
	default:
		c.quorum = Lost
	}
}

func (c *machine) forgetLeader(now time.Time, term uint64) {
	c.term, c.leader, c.leaderUnsure = term, 0, now
}

func (c *machine) learnLeader(id, term uint64) {
	c.term, c.leader, c.leaderUnsure = max(c.term, term), id, time.Time{}
}
