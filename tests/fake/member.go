package fake

import (
	"context"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"
)

// Fault is a set of things that are wrong with a member.
type Fault uint8

// None is the absence of faults.
const None Fault = 0

const (
	// Down members have dropped their connections, and refuse dials.
	Down Fault = 1 << iota
	// Blackholed members keep their connections open, and nothing passes.
	Blackholed
	// Isolated members know no leader. Calls that need a quorum block.
	Isolated
	// StorageStalled members answer only health checks, as during a defragmentation.
	StorageStalled
	// ApplyStalled members know the leader, but calls that need a quorum block.
	ApplyStalled
	// NotServing members say so in health checks.
	NotServing
	// Learner members serve only Status and serializable reads.
	Learner
)

// Probe is the method under which health probes' reads are counted and hooked.
const Probe = "probe"

// Call is a unary call as a [Hook] sees it.
type Call struct {
	Member *Member
	// Method is the full gRPC method name, or [Probe].
	Method  string
	Request any
	// Serve handles the call as the member would without a hook.
	Serve func() (any, error)
}

// Hook takes over a member's unary calls. It can fail one, hold it, or serve it and lose the reply.
type Hook func(context.Context, Call) (any, error)

// Member is one server.
type Member struct {
	Name     string
	Endpoint string
	ID       uint64

	cluster  *Cluster
	server   *grpc.Server
	listener *bufconn.Listener
	watches  atomic.Int64

	// The rest is guarded by cluster.mu.
	clusterID uint64
	faults    Fault
	wiped     bool
	// isolatedIn is the last term that an isolated member heard of.
	isolatedIn uint64
	delay      time.Duration
	hook       Hook
	calls      map[string]int
	dials      []time.Time
	conns      map[*clientConn]struct{}
}

// SetFaults replaces the member's faults. It causes no election; see [Cluster.Elect].
func (m *Member) SetFaults(f Fault) {
	m.cluster.change(func() {
		if m.faults&Isolated == 0 {
			m.isolatedIn = m.cluster.term
		}
		m.faults = f
	})
	if f&Down != 0 {
		m.DropConns()
	}
}

// SetDelay makes each unary call that arrives from now on wait before it is served.
func (m *Member) SetDelay(d time.Duration) { m.cluster.change(func() { m.delay = d }) }

// SetHook replaces the member's hook. Nil removes it.
func (m *Member) SetHook(h Hook) { m.cluster.change(func() { m.hook = h }) }

// SetClusterID makes the member answer for another cluster.
func (m *Member) SetClusterID(id uint64) { m.cluster.change(func() { m.clusterID = id }) }

// Wipe makes the member answer as a cluster of its own, with one member.
func (m *Member) Wipe() { m.cluster.change(func() { m.clusterID, m.wiped = ClusterID+m.ID, true }) }

// Calls counts the calls and streams that have arrived for the given methods, or for any if none is given.
func (m *Member) Calls(methods ...string) (n int) {
	m.cluster.mu.Lock()
	defer m.cluster.mu.Unlock()
	for _, method := range methods {
		n += m.calls[method]
	}
	if len(methods) == 0 {
		for _, count := range m.calls {
			n += count
		}
	}
	return n
}

// Header returns the header of a reply from this member at the given revision.
func (m *Member) Header(revision int64) *pb.ResponseHeader {
	m.cluster.mu.Lock()
	defer m.cluster.mu.Unlock()
	h := &pb.ResponseHeader{ClusterId: m.clusterID, MemberId: m.ID, RaftTerm: m.cluster.term, Revision: revision}
	if m.faults&Isolated != 0 {
		h.RaftTerm = m.isolatedIn
	}
	return h
}

// Has reports whether the member has any of the given faults.
func (m *Member) Has(f Fault) bool {
	m.cluster.mu.Lock()
	defer m.cluster.mu.Unlock()
	return m.faults&f != 0
}

// Leader returns the ID of the leader that the member knows, or 0.
func (m *Member) Leader() uint64 {
	m.cluster.mu.Lock()
	defer m.cluster.mu.Unlock()
	if m.cluster.leader == nil || m.faults&Isolated != 0 {
		return 0
	}
	return m.cluster.leader.ID
}

// AwaitQuorum blocks until the member can commit, or returns the context's error.
func (m *Member) AwaitQuorum(ctx context.Context) error {
	m.cluster.await(ctx.Done(), func() bool {
		leader := m.cluster.leader
		return m.faults&(Isolated|ApplyStalled|StorageStalled) == 0 && leader != nil && leader.faults&(Down|Isolated) == 0
	})
	return ctx.Err()
}

// AwaitStorage blocks until the member can read its own storage, or returns the context's error.
func (m *Member) AwaitStorage(ctx context.Context) error {
	m.cluster.await(ctx.Done(), func() bool { return m.faults&StorageStalled == 0 })
	return ctx.Err()
}
