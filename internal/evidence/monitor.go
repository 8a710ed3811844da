package evidence

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/internal/rpc"
)

// Monitor takes the news about one endpoint. Package health implements it, under its lock.
type Monitor interface {
	// Connected reports a new connection, which probes will use, and how long its first answer took.
	Connected(conn grpc.ClientConnInterface, link *Link, roundTrip time.Duration)
	// Offer tries a spare connection, and calls adopt if that does better than the one in use:
	// it answers while that is dead, or proves quorum while that does not. The trial ends with ctx.
	Offer(ctx context.Context, conn grpc.ClientConnInterface, link *Link, adopt func())
	// MayBeLoadBalancer reports whether another dial to the endpoint might reach another member.
	MayBeLoadBalancer() bool
	// Disconnected reports that the connection was lost or could not be made.
	Disconnected(reason string)
	// StandBy reports that the connection was closed because it is not needed.
	StandBy()
	// Remove makes the monitor forget the endpoint.
	Remove()

	// Failed reports a call that failed in a way that may be the member's fault, and whether
	// the member has admitted that it is.
	Failed(reason string, admitted bool)
	// HeaderChanged reports a reply with an unexpected cluster, member or term.
	HeaderChanged(h *pb.ResponseHeader, provesQuorum bool)
	// CallOverdue reports a small call, sent at the given time, that has no answer yet.
	CallOverdue(sent time.Time, linearizableRead bool)
	// CallStuck reports a call that the member has left behind, and StuckCallEnded its end.
	CallStuck(rpc.Shape)
	StuckCallEnded(shape rpc.Shape, answered bool)
	// Review has the monitor look at the [Facts] again.
	Review()
}

// MonitorConfig is what users can set of a monitor.
type MonitorConfig struct {
	// IdleInterval, if set, is the longest that a member goes unprobed.
	IdleInterval time.Duration
	// ClusterID, if set, is the only cluster to serve.
	ClusterID uint64
}

// Token is the client's auth token, and where to report what probes find out about it.
type Token struct {
	Value string
	// Refused is told of each probe that was turned away for want of a good token, and whether
	// more are to follow for the sake of a stream.
	Refused func(streams bool)
	// Blocks is told that the cluster serves, but holds every request that has this token.
	Blocks func()
}

// Dialer changes an endpoint's connections for its monitor, on goroutines of their own.
type Dialer interface {
	// Redial replaces the connection. Calls in flight may finish on the old one.
	Redial()
	// DialBeside makes a spare connection, and hands it to [Monitor.Offer].
	DialBeside()
	// DropSpares closes those.
	DropSpares()
}

// Facts is what an endpoint has recorded without telling its monitor.
type Facts struct {
	// Proven is the send time of the latest proof of quorum, and ReadProven of the latest by a read.
	Proven, ReadProven time.Time
	// Wanted is the latest time since which a proof has been asked for.
	Wanted time.Time
	// Revision is the highest in the replies since the facts were last taken, or 0.
	Revision int64
	Streams  int
	// Delivered is when a stream last had events, and Carried when the last one began.
	Delivered, Carried time.Time
}

// Verdict is what an endpoint must know in order to tell news from routine.
type Verdict struct {
	// MemberID and ClusterID are what replies are expected to carry.
	MemberID, ClusterID uint64
	Proxy, Healthy      bool
	// Avoided lists the shapes that are better sent to another member.
	Avoided []rpc.Shape
	// Awaiting is whether a proof by a request sent at or after AwaitedSince would change a verdict.
	Awaiting     bool
	AwaitedSince time.Time
}

// Facts returns what has been recorded.
func (e *Endpoint) Facts() Facts {
	epoch := e.cluster.epoch
	return Facts{
		Proven: e.proven.load(epoch), ReadProven: e.readProven.load(epoch), Wanted: e.wanted.load(epoch),
		Revision: e.revision.Swap(0), Streams: e.Streams(), Delivered: e.delivered.load(epoch), Carried: e.carried.load(epoch),
	}
}

// Publish takes the monitor's verdict, which rests on a proof sent at proven. It reports whether
// an awaited proof has come meanwhile: that has set off no review of its own.
func (e *Endpoint) Publish(v Verdict, proven time.Time) (missedProof bool) {
	e.memberID.Store(v.MemberID)
	e.clusterID.Store(v.ClusterID)
	e.proxy.Store(v.Proxy)
	e.healthy.Store(v.Healthy)
	var avoided *[]rpc.Shape
	if v.Avoided != nil {
		avoided = new(v.Avoided)
	}
	e.avoided.Store(avoided)
	if !v.Awaiting {
		e.awaited.Store(notAwaited)
		return false
	}
	since := Latest(v.AwaitedSince, e.cluster.epoch)
	e.awaited.Store(int64(since.Sub(e.cluster.epoch)))
	return proven.Before(since) && e.ProvenSince(since)
}

// WakeWaiters closes the channel that [Endpoint.Verified] has given out.
func (e *Endpoint) WakeWaiters() {
	if verified := e.verified.Swap(nil); verified != nil {
		close(*verified)
	}
}

// ProbeAnswered records how long a successful read probe took.
func (e *Endpoint) ProbeAnswered(took time.Duration) {
	e.latency[rpc.SmallRead].Observe(took, e.Patience(rpc.SmallRead))
}

// GuessLatency stands in for the duration of a small read until one has been timed.
func (e *Endpoint) GuessLatency(d time.Duration) { e.latency[rpc.SmallRead].Guess(d) }

// RecordProof notes a proof of quorum by a request sent at the given time, and tells nobody.
func (e *Endpoint) RecordProof(sent time.Time, byRead bool) {
	e.proven.raise(e.cluster.epoch, sent)
	if byRead {
		e.readProven.raise(e.cluster.epoch, sent)
	}
}
