// Package evidence is what calls, streams and connections record about the members. It takes no
// lock, and tells package health only what may change a verdict.
package evidence

import (
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/outrigger/outrigger/internal/timing"
)

// Cluster is the evidence that all endpoints of one client share.
type Cluster struct {
	Load Load

	epoch    time.Time
	id, term atomic.Uint64
	revision atomic.Int64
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

// Revision returns the highest revision in any reply so far.
func (c *Cluster) Revision() int64 { return c.revision.Load() }

// Rewind lowers [Cluster.Revision], once the history is known to have gone back. It does
// nothing if that is no longer from.
func (c *Cluster) Rewind(from, to int64) { c.revision.CompareAndSwap(from, to) }

// ForgetRevision is for a client that has moved to another cluster.
func (c *Cluster) ForgetRevision() { c.revision.Store(0) }
