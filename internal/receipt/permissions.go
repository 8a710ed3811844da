package receipt

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/outrigger/outrigger/internal/rpc"
)

// checkPut has etcd check what it would for put on its own, in requests that change nothing.
func (w *write) checkPut(put *pb.PutRequest) error {
	if put.GetPrevKv() {
		if _, err := w.read(&pb.RangeRequest{Key: put.GetKey(), CountOnly: true}); err != nil {
			return err
		}
	}
	if put.GetLease() == 0 {
		return nil
	}
	// etcd looks for the key, which is no receipt's, after it has checked the lease.
	dryRun := w.request.Aside(pb.KV_Put_FullMethodName, &pb.PutRequest{Key: append(slices.Clip(w.slot.key), '-'), Lease: put.GetLease(), IgnoreValue: true}, &pb.PutResponse{})
	if err := sendHarmless(w.next, dryRun); !rpc.Is(err, rpctypes.ErrGRPCKeyNotFound) {
		return err
	}
	return nil
}

// tryUnnested shows etcd every part of txn at the top level, and runs it if its
// comparisons hold. If it returns neither true nor an error, txn is permitted, and is
// to be sent nested under the same mark, which accounts for any attempt made here.
func (w *write) tryUnnested(txn *pb.TxnRequest, mark []byte) (done bool, err error) {
	s := w.slot
	// The failure branch must not run yet, so its reads are reduced to their keys.
	var reads, writes []*pb.RequestOp
	for _, op := range txn.GetFailure() {
		if r := op.GetRequestRange(); r != nil {
			reads = append(reads, rpc.RangeOp(&pb.RangeRequest{Key: r.GetKey(), RangeEnd: r.GetRangeEnd(), CountOnly: true}))
		} else {
			writes = append(writes, op)
		}
	}
	if len(writes) > 0 {
		dryRun := w.request.Aside(pb.KV_Txn_FullMethodName, &pb.TxnRequest{Compare: []*pb.Compare{rpc.ModRevisionIs(s.key, -1)}, Success: writes}, &pb.TxnResponse{})
		if err := sendHarmless(w.next, dryRun); err != nil {
			return false, err
		}
	}
	resp, err := w.send(&pb.TxnRequest{
		Compare: append(slices.Clip(txn.GetCompare()), rpc.ModRevisionIs(s.key, s.revision)),
		Success: append(slices.Clip(txn.GetSuccess()), rpc.PutOp(s.key, mark, s.lease)),
		Failure: reads,
	})
	if err != nil || !resp.GetSucceeded() {
		return false, err
	}
	s.advance(resp.GetHeader())
	resp.Responses = resp.GetResponses()[:len(txn.GetSuccess())]
	return true, w.reply(&pb.ResponseOp{Response: &pb.ResponseOp_ResponseTxn{ResponseTxn: resp}}, resp.GetHeader())
}
