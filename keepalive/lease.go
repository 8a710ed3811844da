package keepalive

import (
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
)

const (
	// A renewal may take a sixth of the shortest TTL on its stream, within these bounds.
	// clientv3 renews at a third, which leaves room for three tries.
	minRenewalWait, maxRenewalWait = 300 * time.Millisecond, 2 * time.Second
	// renewalBacklog is about how long a renewal may queue in the server, where no urgent one can pass it.
	renewalBacklog = 50 * time.Millisecond
	// A leader that failed a leg is tried again after firstAbsence, and twice as late each time.
	firstAbsence, maxAbsence = time.Second, 32 * time.Second
)

// leaseProtocol gives the renewals their clock, and keeps them on the leader. etcd answers
// them one at a time, so only the wait for the next answer needs timing.
type leaseProtocol struct {
	*renewals
	pool *balancer.Pool

	// waitingSince is when the wait for the next answer began, and wait is the same on link.
	waitingSince time.Time
	wait         health.Wait
	link         *health.Link
	shortestTTL  time.Duration
	// timeouts counts the legs in a row that answered nothing.
	timeouts int
	timing   bool

	// term is the highest in any answer, and checkedTerm the highest that check has seen.
	term, checkedTerm uint64
	// leader is the leg's connection if that began on the leader.
	leader *balancer.Conn
	// shunnedLeader failed a leg, and is avoided for absence, until returnAt.
	shunnedLeader *balancer.Conn
	absence       time.Duration
	returnAt      time.Time
}

func (p *leaseProtocol) box() *mailbox[pb.LeaseKeepAliveRequest, pb.LeaseKeepAliveResponse] {
	return &p.mailbox
}

func (p *leaseProtocol) finished() bool { return p.unanswered() == 0 }

func (p *leaseProtocol) request(req *pb.LeaseKeepAliveRequest) {
	now := time.Now()
	if p.unanswered() == 0 {
		p.beginWait(now)
	}
	p.ask(now, req.GetID())
}

func (p *leaseProtocol) begin(l *leg) {
	p.link, p.timing = l.link, false
	p.beginWait(time.Now())
	if slices.Contains(l.route.Avoid, p.leader) && p.leader != nil {
		p.shun(p.waitingSince, p.leader)
	}
	p.leader = nil
	if l.member.Role == health.RoleLeader {
		p.leader = l.conn
	}
	p.restart(renewalBacklog+2*l.conn.Latency(), l.member.Proxy)
}

func (p *leaseProtocol) beginWait(now time.Time) {
	if p.waitingSince = now; p.link != nil {
		p.wait = p.link.Wait(now)
	}
}

func (p *leaseProtocol) shun(now time.Time, leader *balancer.Conn) {
	if leader != p.shunnedLeader || now.Sub(p.returnAt) > maxAbsence {
		p.absence = 0
	}
	p.absence = min(max(2*p.absence, firstAbsence), maxAbsence)
	p.shunnedLeader, p.returnAt = leader, now.Add(p.absence)
}

func (*leaseProtocol) vet(*leg, *pb.LeaseKeepAliveResponse, func(func())) error { return nil }

func (p *leaseProtocol) reply(resp *pb.LeaseKeepAliveResponse) error {
	p.beginWait(time.Now())
	p.timeouts, p.term = 0, max(p.term, resp.GetHeader().GetRaftTerm())
	if ttl := time.Duration(resp.GetTTL()) * time.Second; ttl > 0 && (p.shortestTTL == 0 || ttl < p.shortestTTL) {
		p.shortestTTL = ttl
	}
	p.answer(p.waitingSince, resp)
	return nil
}

func (p *leaseProtocol) wantsCheck() bool {
	return p.unanswered() > 0 && !p.timing || p.term > p.checkedTerm
}

func (p *leaseProtocol) check(now time.Time, l *leg, v *balancer.View) (wake time.Time, move string) {
	if p.term > max(p.checkedTerm, v.Term) {
		l.conn.Verify(now) // a client that only renews has no other way to learn who leads now
	}
	p.checkedTerm = p.term
	if wake, move = p.checkAnswers(now, l, v); move != "" {
		return now, move
	}
	leader := p.pool.Leader()
	switch m, _ := v.Member(l.conn); {
	case leader == nil || m.Role == health.RoleLeader:
		return wake, ""
	case leader == p.shunnedLeader && now.Before(p.returnAt):
		return earliest(p.returnAt, wake), ""
	}
	return now, "returning to the leader"
}

func (p *leaseProtocol) checkAnswers(now time.Time, l *leg, v *balancer.View) (wake time.Time, move string) {
	if p.timing = p.unanswered() > 0; !p.timing {
		return time.Time{}, ""
	}
	if len(p.toCaller) > readAhead/2 {
		p.beginWait(now) // the leg may be unread because of a slow caller, which is not the member's fault
	}
	patience := l.conn.Patience(health.SmallWrite)
	if overdue := p.waitingSince.Add(2 * patience); now.Before(overdue) {
		return overdue, ""
	}
	l.conn.Verify(p.waitingSince)
	// A follower that forwarded the renewal to the old leader waits 7 s for it.
	if v.Term > l.term && l.term != 0 {
		return now, "the leader changed under a renewal"
	}
	// Waiting longer each time lets a cluster that is slow everywhere answer at last.
	wait := min(max(p.shortestTTL/6, minRenewalWait), maxRenewalWait)<<min(p.timeouts/3, 4) + patience
	since := p.waitingSince
	if p.pool.Choose(balancer.Route{Need: balancer.Write, Avoid: []*balancer.Conn{l.conn}}) == l.conn {
		// A new stream would queue behind the same bytes.
		since = p.wait.Since().Add(l.conn.Allowance(now))
	}
	if timeout := since.Add(wait); now.Before(timeout) {
		return timeout, ""
	}
	p.timeouts++
	l.shunned = true
	return now, "a renewal got no answer in time"
}
