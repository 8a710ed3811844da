package retry

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/release"
)

// checksNestedTxns reports whether the members are known to check permissions inside a
// nested Txn. Older ones would run a forbidden Txn if it came inside a receipt's.
func checksNestedTxns(v *balancer.View) bool {
	var known bool
	for _, m := range v.Members {
		if m.Version == "" && m.State != health.Healthy {
			continue // it may never have answered
		}
		if known = release.Has(m.Version, "3.5.30", "3.6.9"); !known {
			break
		}
	}
	return known
}

// writeUnnested shows etcd every part of txn at the top level, and runs it if its
// comparisons hold. If it returns neither true nor an error, txn is permitted, and is
// to be sent nested under the same mark, which settles any attempt made here.
func (c *call) writeUnnested(s *slot, txn *pb.TxnRequest, mark []byte, reply any) (settled bool, err error) {
	// The failure branch must not run yet, so its reads are reduced to their keys.
	var reads, writes []*pb.RequestOp
	for _, op := range txn.GetFailure() {
		if r := op.GetRequestRange(); r != nil {
			reads = append(reads, rangeOp(&pb.RangeRequest{Key: r.GetKey(), RangeEnd: r.GetRangeEnd(), CountOnly: true}))
		} else {
			writes = append(writes, op)
		}
	}
	if len(writes) > 0 {
		dryRun := c.aside(pb.KV_Txn_FullMethodName, &pb.TxnRequest{Compare: []*pb.Compare{modRevisionIs(s.key, -1)}, Success: writes})
		dryRun.plan.resend = freely
		if err := dryRun.run(&pb.TxnResponse{}); err != nil {
			return false, err
		}
	}
	c.req = &pb.TxnRequest{
		Compare: append(slices.Clip(txn.GetCompare()), modRevisionIs(s.key, s.revision)),
		Success: append(slices.Clip(txn.GetSuccess()), putOp(s.key, mark, s.lease)),
		Failure: reads,
	}
	resp := &pb.TxnResponse{}
	if err := c.run(resp); err != nil || !resp.GetSucceeded() {
		return false, err
	}
	s.advance(resp.GetHeader())
	resp.Responses = resp.GetResponses()[:len(txn.GetSuccess())]
	return true, c.unwrap(reply, &pb.ResponseOp{Response: &pb.ResponseOp_ResponseTxn{ResponseTxn: resp}}, resp.GetHeader())
}
