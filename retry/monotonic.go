package retry

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/health"
)

// runMonotonic runs a serializable read whose reply must not be older than any that
// the client had seen when it began. A stale reply is followed by a linearizable
// read or, without a quorum, by a try of each other member first.
func (c *call) runMonotonic(reply any) error {
	ranges := rangesOf(c.req)
	if txn, _ := c.req.(*pb.TxnRequest); len(ranges)+len(txn.GetCompare()) == 0 {
		return c.run(reply) // it reads no key
	}
	floor := c.pool.Revision()
	asksAhead := slices.ContainsFunc(ranges, func(r *pb.RangeRequest) bool { return r.GetRevision() > floor })
	for range max(len(c.pool.View().Members), 1) {
		err := c.run(reply)
		// A member that takes a revision already seen for a future one is stale too.
		if err == nil && headerOf(reply).GetRevision() >= floor || err != nil && (asksAhead || !is(err, rpctypes.ErrGRPCFutureRev)) {
			return err
		}
		if c.avoid = append(c.avoid, c.answered); c.pool.View().Quorum == health.Proven {
			break
		}
	}
	c.req = asLinearizable(c.req)
	c.plan = planFor(c.method, c.req)
	err := c.run(reply)
	if revision := headerOf(reply).GetRevision(); err == nil && revision < floor {
		c.pool.Rewind(floor, revision) // the history went back, and no member will reach the floor soon
	}
	if resp, ok := reply.(*pb.TxnResponse); ok && len(ranges) == 0 {
		resp.Responses = nil // the answer to the read that asLinearizable added
	}
	return err
}

// rangesOf returns the reads in a request that needs no quorum.
func rangesOf(req any) (ranges []*pb.RangeRequest) {
	switch r := req.(type) {
	case *pb.RangeRequest:
		return []*pb.RangeRequest{r}
	case *pb.TxnRequest:
		for _, op := range slices.Concat(r.GetSuccess(), r.GetFailure()) {
			ranges = append(ranges, op.GetRequestRange())
		}
	}
	return ranges
}

// asLinearizable returns a linearizable copy of a request that reads keys.
func asLinearizable(req any) any {
	message, _ := req.(proto.Message)
	message = proto.Clone(message)
	ranges := rangesOf(message)
	for _, r := range ranges {
		r.Serializable = false
	}
	if txn, ok := message.(*pb.TxnRequest); ok && len(ranges) == 0 {
		// etcd serves bare comparisons locally. A compared key is one that the user may read.
		read := &pb.RangeRequest{Key: txn.GetCompare()[0].GetKey(), CountOnly: true}
		txn.Success = []*pb.RequestOp{{Request: &pb.RequestOp_RequestRange{RequestRange: read}}}
	}
	return message
}

func headerOf(reply any) *pb.ResponseHeader {
	if r, ok := reply.(interface{ GetHeader() *pb.ResponseHeader }); ok {
		return r.GetHeader()
	}
	return nil
}
