package retry

import (
	"time"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
)

const (
	// checkInterval is the longest that a member goes unproven under an overdue call.
	checkInterval = 500 * time.Millisecond
	// stuckAfter is when a small read is hedged although its member answers others.
	stuckAfter = time.Second
	// lastWord is how long a write's reply may trail the news of an election.
	lastWord = 100 * time.Millisecond
	// unwatchedWait is how long a write waits on a removed endpoint, which is no longer
	// probed. A live member answers within etcd's own 7 s, if only with a timeout.
	unwatchedWait = 30 * time.Second
	// maxHedges bounds the hedges started by one attempt.
	maxHedges = 3
)

// supervisor watches over an attempt that is overdue.
type supervisor struct {
	*attempt
	// doubted and deposed are when the member was first seen in doubt, and the term to have moved on.
	doubted, deposed time.Time
	// removed is when its endpoint was first seen to have left the pool.
	removed time.Time
	hedges  int
	// wake is the earliest time at which a waiting period ends.
	wake time.Time
}

// supervise reports the attempt as overdue, and then keeps its member proven until
// the attempt ends, is overtaken by a hedge, or is not worth waiting for.
func (a *attempt) supervise() {
	defer a.supervised.Done()
	s := supervisor{attempt: a}
	if a.call.plan.class == health.Bulk {
		s.verify(a.sent) // it may just be large, which is no cause to hold writes
	} else {
		a.conn.Overdue(a.sent)
	}
	interval, checked := 4*a.patience(), time.Now()
	timer := time.NewTimer(checkInterval)
	defer timer.Stop()
	for a.Err() == nil {
		if now := time.Now(); !now.Before(checked.Add(min(interval, checkInterval))) {
			s.verify(checked)
			interval, checked = min(2*interval, checkInterval), now
		}
		s.wake = checked.Add(min(interval, checkInterval))
		v := a.call.pool.View()
		if s.settle(v) {
			a.cancel()
			return
		}
		timer.Reset(time.Until(s.wake))
		select {
		case <-a.Done():
		case <-v.Changed():
		case <-timer.C:
		}
	}
}

func (s *supervisor) verify(since time.Time) {
	if !s.conn.ProvenSince(since) {
		s.conn.Verify(since)
	}
}

// passed reports whether d has passed since t, and otherwise books a wake-up.
func (s *supervisor) passed(t time.Time, d time.Duration) bool {
	due := t.Add(d)
	if !time.Now().Before(due) {
		return true
	}
	if due.Before(s.wake) {
		s.wake = due
	}
	return false
}

// settle reports whether the attempt is to be cancelled.
func (s *supervisor) settle(v *balancer.View) bool {
	m, listed := v.Member(s.conn)
	if m.State == health.Healthy {
		s.doubted = time.Time{}
	} else if s.doubted.IsZero() {
		s.doubted = time.Now()
	}
	if !listed && s.removed.IsZero() {
		s.removed = time.Now()
	}
	switch plan := s.call.plan; {
	case plan.kind == Composite:
	case listed && m.Silences != s.silences:
		s.givenUp = "it stopped answering altogether"
	case listed && m.Redials != s.redials && plan.dispensable() && m.State == health.Healthy:
		s.givenUp = "a new connection answers sooner"
	case s.waitedOutQuorum(v, m):
		s.givenUp = "no member proves quorum"
	case plan.kind == Read:
		return s.hedges < maxHedges && s.tryHedge(v, m)
	case plan.dispensable() && m.State.Out() && v.Quorum == health.Proven:
		s.givenUp = "it is " + m.State.String()
	case !listed && plan.provesQuorum && s.passed(s.removed, unwatchedWait):
		s.givenUp = "its endpoint was removed"
	case s.lostInElection(v, m):
		s.givenUp = "the leader changed while the request was in flight"
	}
	return s.givenUp != ""
}

// waitedOutQuorum reports whether a call with no deadline has used up its wait in
// flight. etcd sets no limit on a read that waits for its storage.
func (s *supervisor) waitedOutQuorum(v *balancer.View, m health.Member) bool {
	c := s.call
	servable := c.plan.need == balancer.LocalRead && m.Answering
	return c.plan.repeatable() && !servable && v.Quorum == health.Lost &&
		c.givesUp() && s.passed(s.sent, c.cfg.GiveUpAfter)
}

// lostInElection reports whether a write's reply is not to be expected. Had the entry
// survived the election, a member that has caught up since would have answered.
func (s *supervisor) lostInElection(v *balancer.View, m health.Member) bool {
	if s.term == 0 || v.Term <= s.term || !s.call.plan.provesQuorum {
		return false
	}
	if s.call.plan.dispensable() {
		return true
	}
	if s.deposed.IsZero() {
		s.deposed = time.Now()
		s.verify(s.deposed)
	}
	caughtUp := m.State == health.Healthy && s.conn.ProvenSince(s.deposed)
	// A member that is only slow may still be delivering the reply.
	gone := m.State.Out() && m.State != health.Slow
	wait := lastWord + s.conn.Patience(s.call.plan.class)
	if s.call.plan.class == health.Bulk {
		wait += stuckAfter
	}
	return s.passed(s.deposed, wait) && (caughtUp || gone)
}

// tryHedge runs the read on another member if there is evidence that this would be
// quicker, and reports whether that settled the call. In an election there is none.
func (s *supervisor) tryHedge(v *balancer.View, m health.Member) bool {
	plan := s.call.plan
	outrun := m.State != health.Healthy && (v.Quorum == health.Proven || plan.need == balancer.LocalRead && !m.Answering)
	if outrun && plan.class == health.Bulk && !m.State.Out() {
		outrun = s.passed(s.doubted, s.patience()) // a large read is costly to run twice
	}
	// etcd forwards a TTL query to the leader, and a leader change does not abort that.
	forwardLost := !plan.provesQuorum && plan.need == balancer.Read && s.term != 0 && v.Term > s.term
	stuck := plan.class != health.Bulk && s.hedges == 0 && v.Quorum != health.Stalled && s.passed(s.sent, max(stuckAfter, 8*s.patience()))
	if !outrun && !forwardLost && !stuck {
		return false
	}
	beside := append(s.beside[:len(s.beside):len(s.beside)], s.conn)
	conn := s.call.pool.Alternative(balancer.Route{Need: plan.need, Avoid: beside})
	if conn == nil || !outrun && !forwardLost && !s.call.budget.spend() {
		return false
	}
	s.hedges++
	s.call.Report(Event{Kind: Hedged, Method: s.call.method, Endpoint: conn.Name()})
	s.overtaken = s.runHedge(conn, beside)
	return s.overtaken != nil
}
