package retry

import (
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// asOp returns a key-value write as an operation of a Txn, or nil for any other request.
func asOp(req any) *pb.RequestOp {
	switch r := req.(type) {
	case *pb.PutRequest:
		return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: r}}
	case *pb.DeleteRangeRequest:
		return &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: r}}
	case *pb.TxnRequest:
		return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: r}}
	}
	return nil
}

// unwrap makes the response to an operation the reply to a call of its own.
func (c *call) unwrap(reply any, op *pb.ResponseOp, header *pb.ResponseHeader) error {
	switch r := reply.(type) {
	case *pb.PutResponse:
		r.Header, r.PrevKv = header, op.GetResponsePut().GetPrevKv()
	case *pb.DeleteRangeResponse:
		r.Header, r.Deleted, r.PrevKvs = header, op.GetResponseDeleteRange().GetDeleted(), op.GetResponseDeleteRange().GetPrevKvs()
	case *pb.TxnResponse:
		r.Header, r.Succeeded, r.Responses = header, op.GetResponseTxn().GetSucceeded(), op.GetResponseTxn().GetResponses()
	default:
		return c.replyUnavailable(fmt.Errorf("cannot fill a %T", reply))
	}
	return nil
}

func rangeOp(r *pb.RangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}}
}

func getOp(key []byte) *pb.RequestOp { return rangeOp(&pb.RangeRequest{Key: key}) }

func putOp(key, value []byte, lease int64) *pb.RequestOp {
	return asOp(&pb.PutRequest{Key: key, Value: value, Lease: lease})
}

func modRevisionIs(key []byte, revision int64) *pb.Compare {
	return &pb.Compare{Key: key, Target: pb.Compare_MOD, Result: pb.Compare_EQUAL, TargetUnion: &pb.Compare_ModRevision{ModRevision: revision}}
}
