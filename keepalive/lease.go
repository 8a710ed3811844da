package keepalive

import (
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

// leaseProtocol gives the renewals their clock, and keeps them on the leader. etcd answers
// them one at a time, so only the wait for the next answer needs timing.
type leaseProtocol struct {
	*renewals
	pool *pool.Pool

	// waitingSince is when the wait for the next answer began, and wait is the same on link.
	waitingSince time.Time
	wait         evidence.Wait
	link         *evidence.Link
	shortestTTL  time.Duration
	// timeouts counts the attempts in a row that answered nothing.
	timeouts int
	timed    bool

	// term is the highest in any answer, and checkedTerm the highest that check has seen.
	term, checkedTerm uint64
	// leader is the attempt's connection if that began on the leader.
	leader *pool.Conn
	// avoidedLeader failed an attempt, and is avoided until returnAt. avoidance is how long that was set for.
	avoidedLeader *pool.Conn
	avoidance     time.Duration
	returnAt      time.Time
}

func (p *leaseProtocol) box() *outbox[pb.LeaseKeepAliveRequest, pb.LeaseKeepAliveResponse] {
	return &p.outbox
}

func (p *leaseProtocol) finished() bool { return p.unanswered() == 0 }

func (p *leaseProtocol) request(req *pb.LeaseKeepAliveRequest) {
	now := time.Now()
	if p.unanswered() == 0 {
		p.beginWait(now)
	}
	p.ask(now, req.GetID())
}

func (p *leaseProtocol) begin(a *attempt) {
	p.link, p.timed = a.link, false
	p.beginWait(time.Now())
	if slices.Contains(a.route.Avoid, p.leader) && p.leader != nil {
		p.avoid(p.waitingSince, p.leader)
	}
	p.leader = nil
	if a.member.Role == health.RoleLeader {
		p.leader = a.conn
	}
	p.restart(timing.RenewalBacklog+2*a.conn.Latency(), a.member.Proxy)
}

func (p *leaseProtocol) beginWait(now time.Time) {
	p.waitingSince = now
	if p.link != nil {
		p.wait = p.link.Wait(now)
	}
}

func (p *leaseProtocol) avoid(now time.Time, leader *pool.Conn) {
	if leader != p.avoidedLeader || now.Sub(p.returnAt) > timing.MaxAvoidance {
		p.avoidance = 0
	}
	p.avoidance = backoff.Next(p.avoidance, timing.FirstLeaderAvoidance, timing.MaxAvoidance)
	p.avoidedLeader, p.returnAt = leader, now.Add(p.avoidance)
}

func (*leaseProtocol) verify(*attempt, *pb.LeaseKeepAliveResponse, func(func())) error { return nil }

func (p *leaseProtocol) reply(resp *pb.LeaseKeepAliveResponse) (progress bool, err error) {
	p.beginWait(time.Now())
	p.timeouts, p.term = 0, max(p.term, resp.GetHeader().GetRaftTerm())
	if ttl := time.Duration(resp.GetTTL()) * time.Second; ttl > 0 && (p.shortestTTL == 0 || ttl < p.shortestTTL) {
		p.shortestTTL = ttl
	}
	p.answer(p.waitingSince, resp)
	return true, nil
}

func (p *leaseProtocol) wantsCheck() bool {
	return p.unanswered() > 0 && !p.timed || p.term > p.checkedTerm
}

func (p *leaseProtocol) check(now time.Time, a *attempt, v *pool.View) (wake time.Time, move string) {
	if p.term > max(p.checkedTerm, v.Term) {
		a.conn.Verify(now) // a client that only renews has no other way to learn who leads now
	}
	p.checkedTerm = p.term
	wake, move = p.checkAnswers(now, a, v)
	if move != "" {
		return now, move
	}
	leader := p.pool.Leader()
	switch m, _ := v.Member(a.conn); {
	case leader == nil || m.Role == health.RoleLeader:
		return wake, ""
	case leader == p.avoidedLeader && now.Before(p.returnAt):
		return earliest(p.returnAt, wake), ""
	}
	return now, "returning to the leader"
}

func (p *leaseProtocol) checkAnswers(now time.Time, a *attempt, v *pool.View) (wake time.Time, move string) {
	p.timed = p.unanswered() > 0
	if !p.timed {
		return time.Time{}, ""
	}
	if len(p.toCaller) > readAhead/2 {
		p.beginWait(now) // the attempt may be unread because of a slow caller, which is not the member's fault
	}
	patience := a.conn.Patience(rpc.SmallWrite)
	if overdue := p.waitingSince.Add(2 * patience); now.Before(overdue) {
		return overdue, ""
	}
	a.conn.Verify(p.waitingSince)
	// A follower that forwarded the renewal to the old leader waits 7 s for it.
	if v.Term > a.term && a.term != 0 {
		return now, "the leader changed under a renewal"
	}
	// Waiting longer each time lets a cluster that is slow everywhere answer at last.
	first := min(max(p.shortestTTL/6, timing.MinRenewalWait), timing.MaxRenewalWait)
	wait := backoff.Delay(first, 16*first, p.timeouts/3) + patience
	since := p.waitingSince
	if p.pool.Choose(pool.Route{Need: rpc.NeedWrite, Avoid: []*pool.Conn{a.conn}}) == a.conn {
		// A new stream would queue behind the same bytes.
		since = p.wait.Since().Add(a.conn.Allowance(now))
	}
	if timeout := since.Add(wait); now.Before(timeout) {
		return timeout, ""
	}
	p.timeouts++
	a.avoid = true
	return now, "a renewal got no answer in time"
}
