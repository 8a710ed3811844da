package health

import (
	"context"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/wait"
)

// endpoint is the monitor's side of an [evidence.Endpoint]: it feeds the news to the machine.
type endpoint struct {
	monitor  *Monitor
	evidence *evidence.Endpoint
	dialer   evidence.Dialer

	// The rest is guarded by monitor.mu.
	member *member
	// conn is nil while there is no connection.
	conn *connection
	// ownProbeDue is when a monitor in a [Group] next needs a probe of its own.
	ownProbeDue time.Time
}

// connection serves the probes, which end when the endpoint leaves it.
type connection struct {
	grpc.ClientConnInterface
	link   *evidence.Link
	ctx    context.Context
	cancel context.CancelFunc
	// refused is the latest token that the member has turned away.
	refused atomic.Pointer[probeToken]
}

// collect brings in what calls and the connection have recorded without the lock.
func (e *endpoint) collect() {
	m, facts := e.member, e.evidence.Facts()
	m.proven, m.readProven = evidence.Latest(m.proven, facts.Proven), evidence.Latest(m.readProven, facts.ReadProven)
	m.wanted, m.answered = evidence.Latest(m.wanted, facts.Wanted), evidence.Latest(m.answered, m.proven)
	m.Latency, m.patience = e.evidence.Latency(), e.evidence.Patience(rpc.SmallRead)
	m.Revision, m.streams = max(m.Revision, facts.Revision), facts.Streams
	m.delivered, m.carried = facts.Delivered, facts.Carried
	if e.conn != nil {
		m.flow = e.conn.link.Flow()
	}
}

func (e *endpoint) retireConn(now time.Time, silentFor time.Duration) {
	if e.conn != nil {
		e.conn.link.Retire(now, silentFor)
		e.conn.cancel()
		e.conn = nil
	}
}

func (e *endpoint) Connected(conn grpc.ClientConnInterface, link *evidence.Link, roundTrip time.Duration) {
	e.monitor.update(func(c *machine, now time.Time) {
		e.retireConn(now, e.member.silenceLeft(now))
		e.conn = &connection{ClientConnInterface: conn, link: link}
		e.conn.ctx, e.conn.cancel = context.WithCancel(e.monitor.ctx)
		e.evidence.GuessLatency(roundTrip)
		c.connected(now, e.member)
		e.collect()
	})
}

func (e *endpoint) Offer(ctx context.Context, conn grpc.ClientConnInterface, link *evidence.Link, adopt func()) {
	m := e.monitor
	inUse := func() (dead, unproven bool) {
		m.update(func(*machine, time.Time) { dead, unproven = !e.member.dead.IsZero(), e.member.State != Healthy })
		return dead, unproven
	}
	spareProves := func() bool {
		r := e.send(&connection{ClientConnInterface: conn, link: link, ctx: ctx}, order{action: probeRead}, func(evidence.Mark) {})
		// At the end of an election both connections answer, and the old one has calls in flight.
		return r.answer == success && m.cluster.Serves(r.header.cluster) && wait.For(ctx, 2*timing.MinOverdue) == nil
	}
	m.spawn(func() {
		better, unproven := inUse()
		if !better && unproven && spareProves() {
			_, better = inUse()
		}
		if better {
			adopt()
		}
	})
}

func (e *endpoint) MayBeLoadBalancer() bool {
	e.monitor.mu.Lock()
	defer e.monitor.mu.Unlock()
	return e.monitor.started && e.monitor.machine.mayBeLoadBalancer(e.member)
}

func (e *endpoint) Disconnected(reason string) {
	e.monitor.mu.Lock()
	known := e.member.State == Unreachable && e.member.Reason == reason
	update := e.monitor.updateSoon
	if e.member.connected {
		update = e.monitor.update
	}
	e.monitor.mu.Unlock()
	if known {
		return
	}
	update(func(c *machine, now time.Time) {
		e.retireConn(now, evidence.NotDead)
		c.disconnected(now, e.member, reason)
	})
}

func (e *endpoint) StandBy() {
	e.monitor.update(func(_ *machine, now time.Time) {
		e.retireConn(now, evidence.NotDead)
		e.member.becomeStandby()
	})
}

func (e *endpoint) Remove() {
	e.monitor.update(func(c *machine, now time.Time) {
		e.retireConn(now, evidence.NotDead)
		c.remove(e.member)
		delete(e.monitor.endpoints, e.member)
		e.evidence.Publish(evidence.Verdict{MemberID: e.member.ID, ClusterID: e.member.ClusterID, Proxy: e.member.Proxy}, now)
		e.evidence.WakeWaiters()
	})
}

func (e *endpoint) Failed(reason string, admitted bool) {
	e.monitor.update(func(c *machine, now time.Time) { c.failed(now, e.member, reason, admitted) })
}

func (e *endpoint) HeaderChanged(h *pb.ResponseHeader, provesQuorum bool) {
	e.monitor.update(func(c *machine, now time.Time) { c.heard(now, e.member, headerOf(h), provesQuorum) })
}

func (e *endpoint) CallOverdue(sent time.Time, read bool) {
	e.monitor.update(func(c *machine, now time.Time) { c.overdue(now, e.member, sent, read) })
}

func (e *endpoint) CallStuck(shape rpc.Shape) {
	e.monitor.update(func(*machine, time.Time) { e.member.callStuck(shape) })
}

func (e *endpoint) StuckCallEnded(shape rpc.Shape, answered bool) {
	e.monitor.update(func(_ *machine, now time.Time) { e.member.stuckCallEnded(now, shape, answered) })
}

func (e *endpoint) Review() { e.monitor.review() }

func headerOf(h *pb.ResponseHeader) header {
	return header{cluster: h.GetClusterId(), member: h.GetMemberId(), term: h.GetRaftTerm(), revision: h.GetRevision()}
}
