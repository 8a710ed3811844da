package retry

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/health"
)

// runMonotonic runs a serializable read whose reply must not be older than any that
// the client had seen when it began. A stale reply is followed by a linearizable
// read or, without a quorum, by a try of each other member first.
func (c *call) runMonotonic(reply any) error {
	linearizable := asLinearizable(c.req)
	if linearizable == nil {
		return c.run(reply)
	}
	floor := c.pool.Revision()
	for range len(c.pool.View().Members) + 1 {
		if err := c.run(reply); err != nil || headerOf(reply).GetRevision() >= floor {
			return err
		}
		if c.pool.View().Quorum == health.Proven {
			break
		}
		c.avoid = append(c.avoid, c.answered)
	}
	c.req, c.plan, c.avoid = linearizable, planFor(c.method, linearizable), nil
	err := c.run(reply)
	if revision := headerOf(reply).GetRevision(); err == nil && revision < floor {
		c.pool.Rewind(revision) // the history went back, and no member will reach the floor soon
	}
	return err
}

// asLinearizable returns a linearizable copy of a key-value read, or nil for any other request.
func asLinearizable(req any) any {
	switch r := req.(type) {
	case *pb.RangeRequest:
		r = proto.CloneOf(r)
		r.Serializable = false
		return r
	case *pb.TxnRequest:
		r = proto.CloneOf(r)
		for _, op := range append(r.Success[:len(r.Success):len(r.Success)], r.Failure...) {
			op.GetRequestRange().Serializable = false
		}
		if len(r.Success)+len(r.Failure) == 0 {
			return nil
		}
		return r
	}
	return nil
}

func headerOf(reply any) *pb.ResponseHeader {
	if r, ok := reply.(interface{ GetHeader() *pb.ResponseHeader }); ok {
		return r.GetHeader()
	}
	return nil
}
