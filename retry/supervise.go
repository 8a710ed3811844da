package retry

import (
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

// supervisor watches over an attempt that has taken a while. Whether that is too long is
// for package health to say; what to do about it is decided here.
type supervisor struct {
	*attempt
	// overdue is since when the attempt has been so, or zero. checked is when its member was last asked for proof.
	overdue, checked time.Time
	// deposed is when the term was first seen to have moved on.
	deposed time.Time
	hedges  int
	// now is the time of this round, and wake the earliest at which a waiting period ends.
	now, wake time.Time
}

// supervise keeps the member proven while the attempt is overdue, until that ends, is
// overtaken by a hedge, or is not worth waiting for.
func (a *attempt) supervise(due time.Time) {
	defer a.supervised.Done()
	s := supervisor{attempt: a}
	timer := time.NewTimer(timing.Recheck)
	defer timer.Stop()
	a.conn.TimerRan(due)
	for a.Err() == nil {
		s.now = time.Now()
		s.wake = s.now.Add(max(timing.Recheck, a.conn.Allowance(s.now)))
		v := a.request.Pool.View()
		s.reportDelay()
		if s.shouldCancel(v) {
			a.cancel()
			return
		}
		timer.Reset(time.Until(s.wake))
		select {
		case <-a.Done():
		case <-v.Changed():
		case <-timer.C:
			a.conn.TimerRan(s.wake)
		}
	}
}

// reached reports whether t has come, and otherwise books a wake-up.
func (s *supervisor) reached(t time.Time) bool {
	if !s.now.Before(t) {
		return true
	}
	// While evidence keeps putting it off, an old call is looked at less and less often.
	t = evidence.Latest(t, s.now.Add(min(s.now.Sub(s.sent)/8, timing.Recheck)))
	if t.Before(s.wake) {
		s.wake = t
	}
	return false
}

func (s *supervisor) reportDelay() {
	switch {
	case !s.reached(s.timed.OverdueAt(s.now)):
		s.overdue = time.Time{}
		s.timed.Delayed(s.now)
	case s.overdue.IsZero():
		s.overdue, s.checked = s.now, s.now
		s.timed.Overdue()
		s.reached(s.now.Add(s.recheckAfter()))
	case s.reached(s.checked.Add(s.recheckAfter())):
		s.conn.Verify(s.checked)
		s.checked = s.now
		s.reached(s.now.Add(s.recheckAfter()))
	}
}

func (s *supervisor) recheckAfter() time.Duration {
	return min(max(4*s.conn.Patience(rpc.SmallRead), s.checked.Sub(s.overdue)), timing.Recheck)
}

// stuck reports whether the member answers others and has left this attempt behind.
func (s *supervisor) stuck() bool {
	plan := &s.request.Plan
	if plan.Class == rpc.Other && plan.Kind != rpc.Read || !s.reached(s.timed.StuckAt(s.now)) {
		return false
	}
	if s.timed.Stuck() {
		return true
	}
	s.reached(s.now.Add(s.conn.Patience(rpc.SmallRead))) // the proof that it has asked for changes no view
	return false
}

// giveUp is why an attempt was not waited for.
type giveUp struct {
	reason string
	// timeout is the error for a write. It is etcd's own, which callers know to be uncertain.
	timeout error
}

// detail is the error for the record, and for a read.
func (g *giveUp) detail(conn *pool.Conn) error {
	return status.Errorf(codes.Unavailable, "outrigger: no reply from %s: %s", conn.Name(), g.reason)
}

// shouldCancel decides by the view, and says why in givenUp unless a hedge has answered.
func (s *supervisor) shouldCancel(v *pool.View) bool {
	m, _ := v.Member(s.conn)
	plan, stuck := &s.request.Plan, s.stuck()
	left := m.State.Out() || s.Link.Retired()
	switch {
	case plan.Kind == rpc.Composite:
	case s.connectionLost():
		s.givenUp = &giveUp{"its connection has stopped delivering", rpctypes.ErrGRPCTimeoutDueToConnectionLost}
	case s.waitedOutQuorum(v, m):
		s.givenUp = &giveUp{"no member proves quorum", rpctypes.ErrGRPCTimeoutDueToConnectionLost}
	case plan.Kind == rpc.Read:
		return s.tryHedge(v, m, stuck)
	case s.request.dispensable() && left && v.Quorum == health.Proven && !s.overdue.IsZero():
		s.givenUp = &giveUp{"another connection answers", rpctypes.ErrGRPCTimeoutDueToConnectionLost}
	case s.request.dispensable() && stuck && m.Proxy:
		s.givenUp = &giveUp{"the proxy answers other calls", rpctypes.ErrGRPCTimeoutDueToConnectionLost}
	case s.lostInElection(v, m):
		s.givenUp = &giveUp{"the leader changed while the request was in flight", rpctypes.ErrGRPCTimeoutDueToLeaderFail}
	}
	return s.givenUp != nil
}

// connectionLost reports whether the wait on a connection that the endpoint has left is over.
// Only etcd's own time limit makes one that was not found dead worth giving up.
func (s *supervisor) connectionLost() bool {
	if !s.Link.Retired() {
		return false
	}
	at, dead := s.Link.LostAt()
	return (dead || s.request.Plan.ProvesQuorum) && s.reached(at)
}

// waitedOutQuorum reports whether a call with no deadline has used up its wait in
// flight. etcd sets no limit on a read that waits for its storage, and answers a write
// within 7 s if it can answer at all.
func (s *supervisor) waitedOutQuorum(v *pool.View, m health.Member) bool {
	r := s.request
	unlikely := !m.Answering || r.Plan.Repeatable() && r.Plan.Need != rpc.NeedLocalRead
	noAnswerToCome := unlikely && v.Quorum == health.Lost && !s.overdue.IsZero()
	return noAnswerToCome && r.givesUp() && s.reached(s.sent.Add(r.cfg.GiveUpAfter))
}

// lostInElection reports whether a write's reply is not to be expected. Had the entry
// survived the election, a member that has caught up since would have answered.
func (s *supervisor) lostInElection(v *pool.View, m health.Member) bool {
	plan := &s.request.Plan
	proposed := plan.ProvesQuorum || plan.Kind == rpc.Repeatable
	if s.term == 0 || v.Term <= s.term || !proposed || s.overdue.IsZero() {
		return false
	}
	// A member that is only slow may still be delivering the reply.
	gone := m.State.Out() && m.State != health.Slow
	if !gone && !s.reached(s.timed.DeliveredBy()) {
		return false
	}
	if s.request.dispensable() {
		return true
	}
	if s.deposed.IsZero() {
		s.deposed = s.now
		s.conn.Verify(s.deposed)
	}
	caughtUp := m.State == health.Healthy && s.conn.ProvenSince(s.deposed)
	wait := timing.ReplyAfterElection + s.conn.Patience(plan.Class)
	if plan.Class.Bulk() {
		wait += timing.BulkReplyAfterElection
	}
	return s.reached(s.deposed.Add(wait)) && (caughtUp || gone)
}
