package batch

import (
	"bytes"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/unary"
)

// Each caller owns its reply, and may change it. So a response that answers several is copied for each.

// ReadOnly is the option of a caller that never changes the keys and values in its reply, and needs no copy.
type ReadOnly struct{ grpc.EmptyCallOption }

// fill gives a member its reply, which is to count operations of the batch's.
func (b *batch) fill(r *unary.Request, m *member, count int) {
	reply := r.Reply
	_, readOnly := rpc.LastOption[ReadOnly](r.Opts)
	if b.lane.kind == identical {
		fillIdentical(reply, b.reply, len(b.members) > 1 && !readOnly)
		return
	}
	all, _ := b.reply.(*pb.TxnResponse)
	header, own := copyHeader(all.GetHeader()), all.GetResponses()[m.first:m.first+count:m.first+count]
	if txn, ok := reply.(*pb.TxnResponse); ok {
		txn.Header, txn.Succeeded, txn.Responses = header, true, own
		return
	}
	rpc.Unwrap(reply, own[0], header)
	if resp, ok := reply.(*pb.RangeResponse); ok && m.shared && !readOnly {
		resp.Kvs = copyKVs(resp.Kvs)
	}
}

func fillIdentical(reply any, from proto.Message, shared bool) {
	resp, isRange := reply.(*pb.RangeResponse)
	if !isRange {
		to, _ := reply.(proto.Message)
		proto.Reset(to)
		proto.Merge(to, from)
		return
	}
	answer, _ := from.(*pb.RangeResponse)
	resp.Header, resp.Kvs, resp.More, resp.Count = copyHeader(answer.GetHeader()), answer.GetKvs(), answer.GetMore(), answer.GetCount()
	if shared {
		resp.Kvs = copyKVs(resp.Kvs)
	}
}

func newReplyFor(read any) proto.Message {
	if _, ok := read.(*pb.RangeRequest); ok {
		return &pb.RangeResponse{}
	}
	return &pb.TxnResponse{}
}

func copyHeader(h *pb.ResponseHeader) *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: h.GetClusterId(), MemberId: h.GetMemberId(), Revision: h.GetRevision(), RaftTerm: h.GetRaftTerm()}
}

// copyKVs allocates each on its own, so that a caller who keeps one does not keep them all.
func copyKVs(kvs []*mvccpb.KeyValue) []*mvccpb.KeyValue {
	kvs = slices.Clone(kvs)
	for i, kv := range kvs {
		kvs[i] = &mvccpb.KeyValue{
			Key: bytes.Clone(kv.GetKey()), Value: bytes.Clone(kv.GetValue()),
			CreateRevision: kv.GetCreateRevision(), ModRevision: kv.GetModRevision(), Version: kv.GetVersion(), Lease: kv.GetLease(),
		}
	}
	return kvs
}

// copyOps returns a request as operations of a Txn.
func copyOps(message any) []*pb.RequestOp {
	switch r := message.(type) {
	case *pb.TxnRequest:
		return proto.CloneOf(r).GetSuccess()
	case *pb.RangeRequest:
		return copyRange(r)
	}
	write, _ := message.(proto.Message)
	return []*pb.RequestOp{rpc.AsOp(proto.Clone(write))}
}

// copyRange is the most frequent copy, and so takes one allocation beside those of the keys.
func copyRange(r *pb.RangeRequest) []*pb.RequestOp {
	c := &struct {
		ops     [1]*pb.RequestOp
		op      pb.RequestOp
		wrapper pb.RequestOp_RequestRange
		read    pb.RangeRequest
	}{}
	proto.Merge(&c.read, r)
	c.ops[0], c.op.Request, c.wrapper.RequestRange = &c.op, &c.wrapper, &c.read
	return c.ops[:]
}
