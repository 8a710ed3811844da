package health

import (
	"context"
	"math"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/internal/wait"
)

// Endpoint takes the evidence about one endpoint of a [Monitor]. What every call
// reports or asks takes no lock unless it is news.
type Endpoint struct {
	monitor *Monitor
	dialer  Dialer

	// proven is the send time of the latest proof of quorum, and readProven of the latest by a read.
	proven, readProven instant
	// wanted is the latest time since which a proof has been asked for.
	wanted instant
	// awaited is the send time, as an offset from the epoch, from which a proof changes a verdict.
	awaited  atomic.Int64
	revision atomic.Int64
	latency  [classes]latency
	streams  atomic.Int64
	// memberID and clusterID are what replies are expected to carry.
	memberID, clusterID atomic.Uint64
	proxy, healthy      atomic.Bool
	avoided             atomic.Pointer[[]Shape]
	// verified is closed and dropped when the proof that is wanted has come, or cannot.
	verified atomic.Pointer[chan struct{}]

	// The rest is guarded by monitor.mu.
	member *member
	link   *Link
	// ownProbeDue is when a monitor in a [Group] next needs a probe of its own.
	ownProbeDue time.Time
}

// Dialer changes an endpoint's connections. Its methods run on goroutines of their own.
type Dialer interface {
	// Redial replaces the connection. Calls in flight may finish on the old one.
	Redial()
	// DialBeside makes a spare connection, and hands it to [Endpoint.Offer].
	DialBeside()
	// DropSpares closes those.
	DropSpares()
}

// NewLink returns the counters for a connection that is being made.
func (e *Endpoint) NewLink() *Link { return &Link{epoch: e.monitor.epoch} }

func (e *Endpoint) dropLink(now time.Time, silentFor time.Duration) {
	if e.link != nil {
		e.link.retire(now, silentFor)
		e.link = nil
	}
}

// Connected reports a new connection, which probes will use, and how long its first answer took.
func (e *Endpoint) Connected(conn grpc.ClientConnInterface, link *Link, roundTrip time.Duration) {
	e.monitor.update(func(now time.Time) {
		e.dropLink(now, e.monitor.machine.silenceLeft(now, e.member))
		e.link, link.conn = link, conn
		link.ctx, link.cancel = context.WithCancel(e.monitor.ctx)
		e.latency[SmallRead].guess(roundTrip)
		e.monitor.machine.connected(now, e.member)
	})
}

// Offer tries a spare connection, and calls adopt if that does better than the one in use:
// it answers while that is dead, or proves quorum while that does not. The trial ends with ctx.
func (e *Endpoint) Offer(ctx context.Context, conn grpc.ClientConnInterface, link *Link, adopt func()) {
	m := e.monitor
	better := func() (dead, unproven bool) {
		m.update(func(time.Time) { dead, unproven = !e.member.dead.IsZero(), e.member.State != Healthy })
		return dead, unproven
	}
	proves := func() bool {
		r := m.prober.send(ctx, conn, link, order{action: probeRead}, func(mark) {})
		// At the end of an election both connections answer, and the old one has calls in flight.
		return r.answer == success && m.servesCluster(r.header.cluster) && wait.For(ctx, 2*overdueFloor) == nil
	}
	m.spawn(func() {
		dead, unproven := better()
		if !dead && unproven && proves() {
			_, dead = better()
		}
		if dead {
			adopt()
		}
	})
}

// MayFrontOthers reports whether another dial to the endpoint might reach another member.
func (e *Endpoint) MayFrontOthers() bool {
	e.monitor.mu.Lock()
	defer e.monitor.mu.Unlock()
	return e.monitor.started && e.monitor.machine.mayFrontOthers(e.member)
}

// Disconnected reports that the connection was lost or could not be made.
func (e *Endpoint) Disconnected(reason string) {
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
	update(func(now time.Time) {
		e.dropLink(now, notDead)
		e.monitor.machine.disconnected(now, e.member, reason)
	})
}

// Rest reports that the connection was closed because it is not needed.
func (e *Endpoint) Rest() {
	e.monitor.update(func(now time.Time) {
		e.dropLink(now, notDead)
		e.member.connected, e.member.doubt = false, doubt{}
		e.member.State, e.member.Reason = Standby, ""
	})
}

// Remove makes the monitor forget the endpoint.
func (e *Endpoint) Remove() {
	e.monitor.update(func(now time.Time) {
		e.dropLink(now, notDead)
		e.monitor.machine.remove(e.member)
		delete(e.monitor.endpoints, e.member)
		e.healthy.Store(false)
		e.release()
	})
}

func (e *Endpoint) prove(sent time.Time, byRead bool) {
	m := e.monitor
	e.proven.raise(m.epoch, sent)
	if byRead {
		e.readProven.raise(m.epoch, sent)
	}
	if int64(sent.Sub(m.epoch)) >= e.awaited.Load() {
		m.update(func(time.Time) {})
	}
}

// notAwaited is the value of awaited when no proof would change anything.
const notAwaited = math.MaxInt64

// Heard reports the header of any message. It returns false if that is from another cluster.
func (e *Endpoint) Heard(h *pb.ResponseHeader, provesQuorum bool) bool {
	m := e.monitor
	cluster, member := h.GetClusterId(), h.GetMemberId()
	if cluster != 0 && cluster != e.clusterID.Load() ||
		member != 0 && member != e.memberID.Load() && !e.proxy.Load() ||
		provesQuorum && h.GetRaftTerm() > m.current.Load().Term {
		m.update(func(now time.Time) { m.machine.heard(now, e.member, headerOf(h), provesQuorum) })
	}
	if !m.serves(h) {
		return false
	}
	if cluster != 0 {
		storeMax(&e.revision, h.GetRevision())
	}
	return true
}

// Failed reports a call that failed in a way that may be the member's fault.
func (e *Endpoint) Failed(reason string) {
	e.monitor.update(func(now time.Time) { e.monitor.machine.failed(now, e.member, reason) })
}

// Verify asks for a probe of this member alone, unless it has proven quorum since the given time.
func (e *Endpoint) Verify(since time.Time) {
	if !e.ProvenSince(since) && !e.wanted.since(e.monitor.epoch, since) {
		e.wanted.raise(e.monitor.epoch, since)
		e.monitor.update(func(time.Time) {})
	}
}

// Verified is like [Endpoint.Verify], and returns a channel that is closed when it is worth
// looking again: a proof has come, or the member is no longer healthy.
func (e *Endpoint) Verified(since time.Time) <-chan struct{} {
	verified := e.verified.Load()
	if verified == nil {
		e.monitor.update(func(time.Time) {
			e.wanted.raise(e.monitor.epoch, since)
			e.member.wanted = latest(e.member.wanted, since)
			e.verified.CompareAndSwap(nil, new(make(chan struct{})))
			verified = e.verified.Load()
		})
	}
	return *verified
}

func (e *Endpoint) release() {
	if verified := e.verified.Swap(nil); verified != nil {
		close(*verified)
	}
}

// Carry announces a stream, whose silence proves nothing. The member is probed about
// twice a second until release is called, once.
func (e *Endpoint) Carry() (release func()) {
	e.monitor.update(func(time.Time) { e.streams.Add(1); e.member.streams++ })
	return func() { e.monitor.update(func(time.Time) { e.streams.Add(-1); e.member.streams-- }) }
}

// HasRoom reports whether one more stream would leave calls half of what the server takes at once.
func (e *Endpoint) HasRoom(link *Link) bool {
	limit := link.streamLimit.Load()
	return limit == 0 || 2*(e.streams.Load()+1) <= limit
}

// Streams counts those that the member carries.
func (e *Endpoint) Streams() int { return int(e.streams.Load()) }

// Avoids reports whether calls of a shape are better sent to another member.
func (e *Endpoint) Avoids(shape Shape) bool {
	avoided := e.avoided.Load()
	return avoided != nil && slices.ContainsFunc(*avoided, func(s Shape) bool { return s.covers(shape) })
}

// ProvenSince reports whether a request sent at or after t has proven quorum through this member.
func (e *Endpoint) ProvenSince(t time.Time) bool { return e.proven.since(e.monitor.epoch, t) }

// Patience is how long a call of the given class may take on an idle client before it is overdue.
func (e *Endpoint) Patience(class Class) time.Duration {
	return max(e.latency[class].limit(), 2*e.Latency())
}

// Allowance is how much longer any call may take for the client's own load and pauses.
func (e *Endpoint) Allowance(now time.Time) time.Duration {
	return e.monitor.load.queueing() + e.monitor.load.lagging(now)
}

// Woke reports that a timer of the client's, which was due at the given time, is running now.
func (e *Endpoint) Woke(due time.Time) { e.monitor.woke(due) }

// Latency is the usual duration of a small read.
func (e *Endpoint) Latency() time.Duration { return e.latency[SmallRead].usual() }

func headerOf(h *pb.ResponseHeader) header {
	return header{cluster: h.GetClusterId(), member: h.GetMemberId(), term: h.GetRaftTerm(), revision: h.GetRevision()}
}
