package health

import (
	"context"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
)

// Endpoint takes the evidence about one endpoint of a [Monitor]. What every call
// reports or asks takes no lock unless it is news.
type Endpoint struct {
	monitor *Monitor
	redial  func()

	// proven is the send time of the latest proof of quorum, as an offset from monitor.epoch.
	proven   atomic.Int64
	revision atomic.Int64
	latency  [classes]latency
	// memberID and clusterID are what replies are expected to carry.
	memberID, clusterID atomic.Uint64
	proxy               atomic.Bool

	// The rest is guarded by monitor.mu.
	member   *member
	link     *link
	verified chan struct{}
	// ownProbeDue is when a monitor in a [Group] next needs a probe of its own.
	ownProbeDue time.Time
}

// link is one connection. Probes that outlive it are ignored.
type link struct {
	conn   grpc.ClientConnInterface
	ctx    context.Context
	cancel context.CancelFunc
}

func (e *Endpoint) dropLink() {
	if e.link != nil {
		e.link.cancel()
		e.link = nil
	}
}

// Connected reports a new connection, which probes will use.
func (e *Endpoint) Connected(conn grpc.ClientConnInterface) {
	e.monitor.update(func(now time.Time) {
		e.dropLink()
		e.link = &link{conn: conn}
		e.link.ctx, e.link.cancel = context.WithCancel(e.monitor.ctx)
		e.monitor.machine.connected(now, e.member)
	})
}

// Disconnected reports that the connection was lost or could not be made.
func (e *Endpoint) Disconnected(reason string) {
	e.monitor.update(func(now time.Time) {
		e.dropLink()
		e.monitor.machine.disconnected(now, e.member, reason)
	})
}

// Rest reports that the connection was closed because it is not needed.
func (e *Endpoint) Rest() {
	e.monitor.update(func(time.Time) {
		e.dropLink()
		e.member.connected, e.member.doubt = false, doubt{}
		e.member.State, e.member.Reason = Standby, ""
	})
}

// Remove makes the monitor forget the endpoint.
func (e *Endpoint) Remove() {
	e.monitor.update(func(time.Time) {
		e.dropLink()
		e.monitor.machine.remove(e.member)
		delete(e.monitor.endpoints, e.member)
	})
}

// Replied reports a successful call that was sent at the given time. provesQuorum
// is true for writes and linearizable reads. It returns false if the reply is from
// another cluster and must be discarded.
func (e *Endpoint) Replied(class Class, sent time.Time, h *pb.ResponseHeader, provesQuorum bool) bool {
	m := e.monitor
	e.latency[class].observe(time.Since(sent), e.Patience(class))
	if !e.Heard(h, provesQuorum) {
		return false
	}
	if provesQuorum {
		storeMax(&e.proven, int64(sent.Sub(m.epoch)))
		if m.attentive.Load() {
			m.update(func(time.Time) {})
		}
	}
	return true
}

// Heard reports the header of any message. It returns false if that is from another cluster.
func (e *Endpoint) Heard(h *pb.ResponseHeader, provesQuorum bool) bool {
	m := e.monitor
	cluster, member := h.GetClusterId(), h.GetMemberId()
	if cluster != 0 && cluster != e.clusterID.Load() ||
		member != 0 && member != e.memberID.Load() && !e.proxy.Load() ||
		provesQuorum && h.GetRaftTerm() > m.current.Load().Term {
		m.update(func(now time.Time) { m.machine.heard(now, e.member, headerOf(h), provesQuorum) })
	}
	if served := m.current.Load().ClusterID; cluster != 0 && served != 0 && cluster != served {
		return false
	}
	if cluster != 0 { // etcd's proxy makes up headers without one
		storeMax(&e.revision, h.GetRevision())
		storeMax(&m.revision, h.GetRevision())
	}
	return true
}

// Overdue reports that a call sent at the given time has outlasted [Endpoint.Patience].
// It means nothing if a later call has been answered.
func (e *Endpoint) Overdue(sent time.Time) {
	if e.ProvenSince(sent) {
		return
	}
	e.monitor.attentive.Store(true) // before the machine reads the proofs, so that none slips between
	e.monitor.update(func(now time.Time) { e.monitor.machine.overdue(now, e.member, sent) })
}

// Failed reports a call that failed in a way that may be the member's fault.
func (e *Endpoint) Failed(reason string) {
	e.monitor.update(func(now time.Time) { e.monitor.machine.failed(now, e.member, reason) })
}

// Verify asks for a probe of this member alone, unless it has proven quorum since the
// given time. The channel is closed when it has, or when it is no longer healthy.
func (e *Endpoint) Verify(since time.Time) <-chan struct{} {
	var verified chan struct{}
	e.monitor.update(func(time.Time) {
		e.member.wanted = latest(e.member.wanted, since)
		if e.verified == nil {
			e.verified = make(chan struct{})
		}
		verified = e.verified
	})
	return verified
}

// Carry announces a stream or a blocking call, whose silence proves nothing. The
// member is probed about twice a second until release is called, once.
func (e *Endpoint) Carry() (release func()) {
	e.monitor.update(func(time.Time) { e.member.streams++ })
	return func() { e.monitor.update(func(time.Time) { e.member.streams-- }) }
}

// ProvenSince reports whether a request sent at or after t has proven quorum through this member.
func (e *Endpoint) ProvenSince(t time.Time) bool {
	proven := e.proven.Load()
	return proven != neverProven && proven >= int64(t.Sub(e.monitor.epoch))
}

// Patience is how long a call of the given class may take before it is overdue.
func (e *Endpoint) Patience(class Class) time.Duration {
	return max(e.latency[class].limit(), 2*e.Latency())
}

// Latency is the usual duration of a small read.
func (e *Endpoint) Latency() time.Duration { return e.latency[SmallRead].usual() }

const neverProven = -1

func storeMax(v *atomic.Int64, n int64) {
	for old := v.Load(); n > old && !v.CompareAndSwap(old, n); old = v.Load() {
	}
}

func headerOf(h *pb.ResponseHeader) header {
	return header{cluster: h.GetClusterId(), member: h.GetMemberId(), term: h.GetRaftTerm(), revision: h.GetRevision()}
}
