package evidence

import (
	"math"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/outrigger/outrigger/internal/rpc"
)

// Endpoint takes the evidence about one endpoint.
type Endpoint struct {
	Monitor
	cluster *Cluster

	// These are the [Facts].
	proven, readProven, wanted, delivered, carried instant
	revision, streams                              atomic.Int64
	latency                                        [rpc.Classes]Latency

	// These are the [Verdict]. awaited is an offset from the epoch, or notAwaited.
	memberID, clusterID atomic.Uint64
	proxy, healthy      atomic.Bool
	avoided             atomic.Pointer[[]rpc.Shape]
	awaited             atomic.Int64
	// verified is closed and dropped when the proof that is wanted has come, or cannot.
	verified atomic.Pointer[chan struct{}]
}

const notAwaited = math.MaxInt64

// NewEndpoint returns an endpoint whose news goes to m.
func (c *Cluster) NewEndpoint(m Monitor) *Endpoint {
	e := &Endpoint{Monitor: m, cluster: c}
	e.awaited.Store(notAwaited)
	return e
}

// NewLink returns the counters for a connection that is being made.
func (e *Endpoint) NewLink() *Link { return &Link{epoch: e.cluster.epoch} }

func (e *Endpoint) prove(sent time.Time, byRead bool) {
	e.RecordProof(sent, byRead)
	if int64(sent.Sub(e.cluster.epoch)) >= e.awaited.Load() {
		e.Review()
	}
}

// Heard reports the header of any message. It returns false if that is from another cluster.
func (e *Endpoint) Heard(h *pb.ResponseHeader, provesQuorum bool) bool {
	cluster, member := h.GetClusterId(), h.GetMemberId()
	otherCluster := cluster != 0 && cluster != e.clusterID.Load()
	otherMember := member != 0 && member != e.memberID.Load() && !e.proxy.Load()
	laterTerm := provesQuorum && h.GetRaftTerm() > e.cluster.term.Load()
	if otherCluster || otherMember || laterTerm {
		e.HeaderChanged(h, provesQuorum)
	}
	if !e.cluster.accept(h) {
		return false
	}
	if cluster != 0 {
		storeMax(&e.revision, h.GetRevision())
		if e.cluster.passesAwaited(h.GetRevision()) {
			e.Review()
		}
	}
	return true
}

// Verify asks for a probe of this member alone, unless it has proven quorum since the given time.
func (e *Endpoint) Verify(since time.Time) {
	if !e.ProvenSince(since) && !e.wanted.since(e.cluster.epoch, since) {
		e.wanted.raise(e.cluster.epoch, since)
		e.Review()
	}
}

// Verified is like [Endpoint.Verify], and returns a channel that is closed when it is worth
// looking again: a proof has come, or the member is no longer healthy.
func (e *Endpoint) Verified(since time.Time) <-chan struct{} {
	for {
		if verified := e.verified.Load(); verified != nil {
			return *verified
		}
		e.wanted.raise(e.cluster.epoch, since)
		verified := make(chan struct{})
		if e.verified.CompareAndSwap(nil, &verified) {
			e.Review()
			return verified
		}
	}
}

// Delivered reports events on a stream, which show that the member applies writes.
func (e *Endpoint) Delivered(now time.Time) { e.delivered.raise(e.cluster.epoch, now) }

// Carry announces a stream, whose silence proves nothing. The member is probed for its
// sake until release is called, once.
func (e *Endpoint) Carry() (release func()) {
	e.carried.raise(e.cluster.epoch, time.Now())
	e.streams.Add(1)
	e.Review()
	return func() {
		e.streams.Add(-1)
		e.Review()
	}
}

// HasRoom reports whether one more stream would leave calls half of what the server takes at once.
func (e *Endpoint) HasRoom(link *Link) bool {
	limit := link.streamLimit.Load()
	return limit == 0 || 2*(e.streams.Load()+1) <= limit
}

// Streams counts those that the member carries.
func (e *Endpoint) Streams() int { return int(e.streams.Load()) }

// Avoids reports whether calls of a shape are better sent to another member.
func (e *Endpoint) Avoids(shape rpc.Shape) bool {
	avoided := e.avoided.Load()
	return avoided != nil && slices.ContainsFunc(*avoided, func(s rpc.Shape) bool { return s.Covers(shape) })
}

// ProvenSince reports whether a request sent at or after t has proven quorum through this member.
func (e *Endpoint) ProvenSince(t time.Time) bool { return e.proven.since(e.cluster.epoch, t) }

// Patience is how long a call of the given class may take on an idle client before it is overdue.
func (e *Endpoint) Patience(class rpc.Class) time.Duration {
	return max(e.latency[class].Limit(), 2*e.Latency())
}

// Allowance is how much longer any call may take for the client's own load and pauses.
func (e *Endpoint) Allowance(now time.Time) time.Duration {
	return e.cluster.Load.Queueing() + e.cluster.Load.Lagging(now)
}

// TimerRan reports that a timer of the client's, which was due at the given time, is running now.
func (e *Endpoint) TimerRan(due time.Time) { e.cluster.Load.TimerRan(due) }

// Latency is the usual duration of a small read.
func (e *Endpoint) Latency() time.Duration { return e.latency[rpc.SmallRead].Usual() }
