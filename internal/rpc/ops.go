package rpc

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// AsOp returns a key-value write as an operation of a Txn, or nil for any other request.
func AsOp(req any) *pb.RequestOp {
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

// RangeOp returns a read as an operation of a Txn.
func RangeOp(r *pb.RangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}}
}

// GetOp reads one key.
func GetOp(key []byte) *pb.RequestOp { return RangeOp(&pb.RangeRequest{Key: key}) }

// PutOp writes one key.
func PutOp(key, value []byte, lease int64) *pb.RequestOp {
	return AsOp(&pb.PutRequest{Key: key, Value: value, Lease: lease})
}

// ModRevisionIs compares a key's mod revision.
func ModRevisionIs(key []byte, revision int64) *pb.Compare {
	return &pb.Compare{Key: key, Target: pb.Compare_MOD, Result: pb.Compare_EQUAL, TargetUnion: &pb.Compare_ModRevision{ModRevision: revision}}
}

// TopLevelReads returns a read itself, or the reads of a Txn that are not nested.
func TopLevelReads(req any) (reads []*pb.RangeRequest) {
	switch r := req.(type) {
	case *pb.RangeRequest:
		return []*pb.RangeRequest{r}
	case *pb.TxnRequest:
		for _, op := range slices.Concat(r.GetSuccess(), r.GetFailure()) {
			if read := op.GetRequestRange(); read != nil {
				reads = append(reads, read)
			}
		}
	}
	return reads
}

// Unwrap makes the response to an operation the reply to a call of its own. It reports
// false if the reply is not of etcd's type.
func Unwrap(reply any, op *pb.ResponseOp, header *pb.ResponseHeader) bool {
	switch r := reply.(type) {
	case *pb.RangeResponse:
		answer := op.GetResponseRange()
		r.Header, r.Kvs, r.More, r.Count = header, answer.GetKvs(), answer.GetMore(), answer.GetCount()
	case *pb.PutResponse:
		r.Header, r.PrevKv = header, op.GetResponsePut().GetPrevKv()
	case *pb.DeleteRangeResponse:
		r.Header, r.Deleted, r.PrevKvs = header, op.GetResponseDeleteRange().GetDeleted(), op.GetResponseDeleteRange().GetPrevKvs()
	case *pb.TxnResponse:
		r.Header, r.Succeeded, r.Responses = header, op.GetResponseTxn().GetSucceeded(), op.GetResponseTxn().GetResponses()
	default:
		return false
	}
	return true
}

// HeaderOf returns the header of any reply, or nil.
func HeaderOf(reply any) *pb.ResponseHeader {
	switch r := reply.(type) {
	case *pb.RangeStreamResponse:
		return r.GetRangeResponse().GetHeader()
	case interface{ GetHeader() *pb.ResponseHeader }:
		return r.GetHeader()
	}
	return nil
}
