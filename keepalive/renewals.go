package keepalive

import (
	"container/heap"
	"maps"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/internal/timing"
)

const (
	// maxLeases is how many leases of one stream may lack an answer before SendMsg blocks.
	maxLeases = 1 << 20
	// minWindow is how many renewals may always be in flight.
	minWindow = 256
)

// renewals is the keep-alive protocol with no clock and no I/O. clientv3 repeats a renewal
// twice a second until it is answered, and etcd serves a stream in order. So each lease has
// one renewal in flight at most, and the rest wait here, where the most urgent can go first.
type renewals struct {
	outbox[pb.LeaseKeepAliveRequest, pb.LeaseKeepAliveResponse]

	leases map[int64]*lease
	// waiting has the leases that have requests and nothing in flight.
	waiting  byExpiry
	inFlight int
	// sent and answered number the renewals of this attempt.
	sent, answered int
	// unordered servers, such as etcd's proxy, hold no renewal up for another.
	unordered bool

	// period is how much of the server's work may be in flight. lately counts the
	// answers in the period that began at periodStart, and in the one before.
	period      time.Duration
	periodStart time.Time
	lately      [2]int
	// sweepAt is the number of leases at which to forget the expired ones.
	sweepAt int
}

type lease struct {
	id      int64
	expires time.Time
	// covered counts the caller's requests that the renewal in flight will answer. Those in
	// later came after it had left, and its answer could be older than they are.
	covered, later int
	// number is that of the renewal in flight.
	number int
}

func newRenewals() *renewals { return &renewals{leases: map[int64]*lease{}} }

func (r *renewals) unanswered() int { return r.inFlight + len(r.waiting) }

func (r *renewals) full(req *pb.LeaseKeepAliveRequest) bool {
	if l := r.leases[req.GetID()]; l != nil && l.covered+l.later > 0 {
		return l.covered+l.later >= maxPending
	}
	return r.unanswered() >= maxLeases
}

func (r *renewals) ask(now time.Time, id int64) {
	l := r.leases[id]
	if l == nil {
		r.sweep(now)
		l = &lease{id: id, expires: now.Add(timing.MinLeaseTTL)}
		r.leases[id] = l
	}
	l.later++
	if l.covered == 0 && l.later == 1 {
		heap.Push(&r.waiting, l)
	}
	r.send()
}

func (r *renewals) sweep(now time.Time) {
	if len(r.leases) >= r.sweepAt {
		maps.DeleteFunc(r.leases, func(_ int64, l *lease) bool { return l.covered+l.later == 0 && l.expires.Before(now) })
		r.sweepAt = 2*len(r.leases) + minWindow
	}
}

// send keeps as many renewals in flight as the server has lately answered in one period.
func (r *renewals) send() {
	for len(r.waiting) > 0 && (r.unordered || r.inFlight < minWindow+max(r.lately[0], r.lately[1])) {
		l, _ := heap.Pop(&r.waiting).(*lease)
		r.inFlight++
		r.sent++
		l.covered, l.later, l.number = l.later, 0, r.sent
		r.toServer = append(r.toServer, &pb.LeaseKeepAliveRequest{ID: l.id})
	}
}

func (r *renewals) answer(now time.Time, resp *pb.LeaseKeepAliveResponse) {
	l := r.leases[resp.GetID()]
	if l == nil || l.covered == 0 {
		return
	}
	r.inFlight--
	r.answered++
	r.unordered = r.unordered || l.number != r.answered
	if now.Sub(r.periodStart) >= r.period {
		r.periodStart, r.lately = now, [2]int{0, r.lately[0]}
	}
	r.lately[0]++

	for range l.covered - 1 {
		r.toCaller = append(r.toCaller, proto.CloneOf(resp))
	}
	r.toCaller = append(r.toCaller, resp)
	l.covered, l.expires = 0, now.Add(time.Duration(resp.GetTTL())*time.Second)
	if l.later > 0 {
		heap.Push(&r.waiting, l)
	}
	r.send()
}

// restart asks a new attempt for all that is unanswered, each lease once.
func (r *renewals) restart(period time.Duration, unordered bool) {
	for _, l := range r.leases {
		if l.covered > 0 {
			l.covered, l.later = 0, l.covered+l.later
			heap.Push(&r.waiting, l)
		}
	}
	r.toServer, r.inFlight, r.sent, r.answered = nil, 0, 0, 0
	r.period, r.lately, r.unordered = period, [2]int{}, unordered
	r.send()
}

// byExpiry is a [heap.Interface].
type byExpiry []*lease

func (h byExpiry) Len() int           { return len(h) }
func (h byExpiry) Less(i, j int) bool { return h[i].expires.Before(h[j].expires) }
func (h byExpiry) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *byExpiry) Push(l any)        { *h = append(*h, l.(*lease)) }

func (h *byExpiry) Pop() any {
	last := len(*h) - 1
	l := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return l
}
