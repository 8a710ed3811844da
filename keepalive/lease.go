package keepalive

import (
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
)

// A renewal may take a sixth of the shortest TTL on its stream, within these bounds.
// clientv3 renews at a third, which leaves room for three tries.
const minRenewalWait, maxRenewalWait = 300 * time.Millisecond, 2 * time.Second

// leaseProtocol keeps the renewals that have no answer yet. etcd answers them one at
// a time, in order, so only the oldest needs timing.
type leaseProtocol struct {
	mailbox[pb.LeaseKeepAliveRequest, pb.LeaseKeepAliveResponse]

	unanswered []renewal
	// waitingSince is when the oldest became the oldest on this leg.
	waitingSince time.Time
	shortestTTL  time.Duration
	// timeouts counts the legs in a row that answered nothing.
	timeouts int
	timing   bool
}

// renewal is one request to etcd, which answers one or more of the caller's.
type renewal struct {
	id      int64
	replies int
}

func (p *leaseProtocol) box() *mailbox[pb.LeaseKeepAliveRequest, pb.LeaseKeepAliveResponse] {
	return &p.mailbox
}

func (p *leaseProtocol) full(*pb.LeaseKeepAliveRequest) bool { return len(p.unanswered) >= maxPending }

func (p *leaseProtocol) finished() bool { return len(p.unanswered) == 0 }

func (p *leaseProtocol) request(req *pb.LeaseKeepAliveRequest) { p.send(renewal{req.GetID(), 1}) }

func (p *leaseProtocol) send(r renewal) {
	if len(p.unanswered) == 0 {
		p.waitingSince = time.Now()
	}
	p.unanswered = append(p.unanswered, r)
	p.toServer = append(p.toServer, &pb.LeaseKeepAliveRequest{ID: r.id})
}

// begin sends each lease once, however often the caller has asked while it waited.
func (p *leaseProtocol) begin(*leg) {
	earlier, place := p.unanswered, map[int64]int{}
	p.unanswered, p.toServer, p.timing = nil, nil, false
	for _, r := range earlier {
		if i, ok := place[r.id]; ok {
			p.unanswered[i].replies += r.replies
			continue
		}
		place[r.id] = len(p.unanswered)
		p.send(r)
	}
}

func (*leaseProtocol) vet(*leg, *pb.LeaseKeepAliveResponse, func(func())) error { return nil }

func (p *leaseProtocol) reply(resp *pb.LeaseKeepAliveResponse) error {
	p.waitingSince, p.timeouts = time.Now(), 0
	if ttl := time.Duration(resp.GetTTL()) * time.Second; ttl > 0 && (p.shortestTTL == 0 || ttl < p.shortestTTL) {
		p.shortestTTL = ttl
	}
	// A proxy may answer out of order.
	for i, r := range p.unanswered {
		if r.id == resp.GetID() {
			copy(p.unanswered[1:], p.unanswered[:i])
			popFront(&p.unanswered)
			for range r.replies {
				p.toCaller = append(p.toCaller, resp)
			}
			break
		}
	}
	return nil
}

func (p *leaseProtocol) wantsCheck() bool { return len(p.unanswered) > 0 && !p.timing }

func (p *leaseProtocol) check(now time.Time, l *leg, v *balancer.View) (wake time.Time, move string) {
	if p.timing = len(p.unanswered) > 0; !p.timing {
		return time.Time{}, ""
	}
	if len(p.toCaller) > readAhead/2 {
		p.waitingSince = now // the leg may be unread because of a slow caller, which is not the member's fault
	}
	patience := l.conn.Patience(health.SmallWrite)
	if overdue := p.waitingSince.Add(2 * patience); now.Before(overdue) {
		return overdue, ""
	}
	if !l.conn.ProvenSince(p.waitingSince) {
		l.conn.Verify(p.waitingSince)
	}
	// A follower that forwarded the renewal to the old leader waits 7 s for it.
	if v.Term > l.term && l.term != 0 {
		return now, "the leader changed under a renewal"
	}
	// Waiting longer each time lets a cluster that is slow everywhere answer at last.
	wait := min(max(p.shortestTTL/6, minRenewalWait), maxRenewalWait)<<min(p.timeouts/3, 4) + patience
	if timeout := p.waitingSince.Add(wait); now.Before(timeout) {
		return timeout, ""
	}
	p.timeouts++
	l.shunned = true
	return now, "a renewal got no answer in time"
}
