// Package evidence is what calls, streams and connections record about the members. It takes no
// lock, and tells package health only what may change a verdict.
package evidence

import (
	"bytes"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

// Cluster is the evidence that all endpoints of one client share.
type Cluster struct {
	Load Load

	epoch    time.Time
	id, term atomic.Uint64
	revision atomic.Int64
	// awaited is a revision whose reaching is news, or 0.
	awaited atomic.Int64
	// denied is set once a probe has been denied its key, and readable is one that the user was allowed.
	denied   atomic.Bool
	readable atomic.Pointer[[]byte]
}

// NewCluster returns evidence whose times count from now.
func NewCluster(now time.Time) *Cluster {
	c := &Cluster{epoch: now}
	c.Load.bulkCost.Store(int64(timing.FirstBulkCost))
	return c
}

// Publish takes the monitor's verdict on the served cluster's ID and term.
func (c *Cluster) Publish(id, term uint64) {
	c.id.Store(id)
	c.term.Store(term)
}

// Serves reports whether a cluster ID may be that of the served cluster.
func (c *Cluster) Serves(id uint64) bool {
	served := c.id.Load()
	return id == 0 || served == 0 || id == served
}

// accept reports whether a header is from the served cluster, and then notes its revision.
func (c *Cluster) accept(h *pb.ResponseHeader) bool {
	if !c.Serves(h.GetClusterId()) {
		return false
	}
	if h.GetClusterId() != 0 { // etcd's proxy makes up headers without one
		storeMax(&c.revision, h.GetRevision())
	}
	return true
}

// AwaitRevision asks for a review at the first reply with the given revision or a later one. 0 asks for none.
func (c *Cluster) AwaitRevision(revision int64) { c.awaited.Store(revision) }

func (c *Cluster) passesAwaited(revision int64) bool {
	awaited := c.awaited.Load()
	return awaited != 0 && revision >= awaited && c.awaited.CompareAndSwap(awaited, 0)
}

// Revision returns the highest revision in any reply so far.
func (c *Cluster) Revision() int64 { return c.revision.Load() }

// Rewind lowers [Cluster.Revision], once the history is known to have gone back. It does
// nothing if that is no longer from.
func (c *Cluster) Rewind(from, to int64) { c.revision.CompareAndSwap(from, to) }

// ForgetRevision is for a client that has moved to another cluster.
func (c *Cluster) ForgetRevision() { c.revision.Store(0) }

// ProbeKey returns the key for probes to read. A denial would prove quorum too, but counts as a failure on the server.
func (c *Cluster) ProbeKey() []byte {
	if c.denied.Load() {
		if key := c.readable.Load(); key != nil {
			return *key
		}
	}
	return []byte(rpc.ProbeKey)
}

// Denied reports that a probe may not read the key.
func (c *Cluster) Denied(key []byte) {
	c.denied.Store(true)
	if known := c.readable.Load(); known != nil && bytes.Equal(*known, key) {
		c.readable.CompareAndSwap(known, nil)
	}
}

// WantsKey reports whether no key is known that the client's user may read.
func (c *Cluster) WantsKey() bool { return c.readable.Load() == nil }

// Readable reports such a key.
func (c *Cluster) Readable(key []byte) {
	if len(key) == 0 { // a watch from the first key on
		key = []byte{0}
	}
	c.readable.Store(new(bytes.Clone(key)))
}
