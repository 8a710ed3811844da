package retry

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/release"
)

// checksTxnsFully reports whether every member is known to check a write's permissions
// inside a Txn as it does outside. Older ones skip nested Txns, and a Put's lease and
// previous value, so a receipt's Txn would carry a forbidden write past them.
func checksTxnsFully(v *balancer.View) bool {
	return len(v.Members) > 0 && !slices.ContainsFunc(v.Members, func(m health.Member) bool {
		return m.State != health.Foreign && !release.Has(m.Version, "3.5.30", "3.6.17")
	})
}

// checkPut has etcd check what it would for put on its own, in requests that change nothing.
func (c *call) checkPut(s *slot, put *pb.PutRequest) error {
	if put.GetPrevKv() {
		if _, err := c.readAt(&pb.RangeRequest{Key: put.GetKey(), CountOnly: true}); err != nil {
			return err
		}
	}
	if put.GetLease() == 0 {
		return nil
	}
	// etcd looks for the key, which is no receipt's, after it has checked the lease.
	dryRun := c.aside(pb.KV_Put_FullMethodName, &pb.PutRequest{Key: append(slices.Clip(s.key), '-'), Lease: put.GetLease(), IgnoreValue: true})
	dryRun.plan.resend = freely
	if err := dryRun.run(&pb.PutResponse{}); !is(err, rpctypes.ErrGRPCKeyNotFound) {
		return err
	}
	return nil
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
