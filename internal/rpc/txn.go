package rpc

import (
	"bytes"
	"cmp"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// guarded reports whether a Txn can change the store at most once, however often and
// however late it runs. That is so if it requires a key's mod revision to be some
// n > 0, success certainly changes that key, and failure only reads: no key ever
// returns to a mod revision that it has left. Revision 0 does not qualify, since a
// deleted key returns to that.
func guarded(r *pb.TxnRequest) bool {
	var failure txnSummary
	failure.add(r.GetFailure())
	return !failure.writes && slices.ContainsFunc(r.GetCompare(), func(c *pb.Compare) bool {
		return requiresModRevision(c) && slices.ContainsFunc(r.GetSuccess(), func(op *pb.RequestOp) bool {
			written, ok := WrittenBy(op)
			return ok && written.Contains(c.GetKey())
		})
	})
}

func requiresModRevision(c *pb.Compare) bool {
	return c.GetTarget() == pb.Compare_MOD && c.GetResult() == pb.Compare_EQUAL && c.GetModRevision() > 0 && len(c.GetRangeEnd()) == 0
}

// txnSummary sums up the operations in both branches of a Txn, nested ones included.
type txnSummary struct {
	writes, ranges, linearizable bool
	bytes                        int
}

func summarize(r *pb.TxnRequest) (s txnSummary) {
	s.add(r.GetSuccess())
	s.add(r.GetFailure())
	return s
}

func (s *txnSummary) add(branch []*pb.RequestOp) {
	for _, op := range branch {
		switch op := op.GetRequest().(type) {
		case *pb.RequestOp_RequestRange:
			s.ranges = s.ranges || len(op.RequestRange.GetRangeEnd()) > 0
			s.bytes += len(op.RequestRange.GetKey())
			s.linearizable = s.linearizable || !op.RequestRange.GetSerializable()
		case *pb.RequestOp_RequestTxn:
			s.linearizable = true // etcd sends any nested Txn through Raft
			s.add(op.RequestTxn.GetSuccess())
			s.add(op.RequestTxn.GetFailure())
		case *pb.RequestOp_RequestPut:
			s.writes = true
			s.bytes += len(op.RequestPut.GetKey()) + len(op.RequestPut.GetValue())
		case *pb.RequestOp_RequestDeleteRange:
			s.writes = true
			s.ranges = s.ranges || len(op.RequestDeleteRange.GetRangeEnd()) > 0
		default:
			s.writes = true
		}
	}
}

// Span is a key or a range of keys, in etcd's notation: an empty end is the key alone,
// and a zero byte is all keys from it on.
type Span struct{ Key, End []byte }

// Contains reports whether key lies in s.
func (s Span) Contains(key []byte) bool {
	if len(s.End) == 0 {
		return bytes.Equal(key, s.Key)
	}
	return bytes.Compare(key, s.Key) >= 0 && (bytes.Equal(s.End, []byte{0}) || bytes.Compare(key, s.End) < 0)
}

// Overlaps reports whether some key lies in both.
func (s Span) Overlaps(other Span) bool {
	return s.Contains(other.Key) && other.Contains(other.Key) || other.Contains(s.Key) && s.Contains(s.Key)
}

// WrittenBy returns the keys that a Put or a Delete touches.
func WrittenBy(op *pb.RequestOp) (Span, bool) {
	if put := op.GetRequestPut(); put != nil {
		return Span{Key: put.GetKey()}, true
	}
	del := op.GetRequestDeleteRange()
	return Span{del.GetKey(), del.GetRangeEnd()}, del != nil
}

// Satisfies reports whether one key meets a comparison.
func Satisfies(kv *mvccpb.KeyValue, c *pb.Compare) bool {
	var order int
	switch c.GetTarget() {
	case pb.Compare_VALUE:
		order = bytes.Compare(kv.GetValue(), c.GetValue())
	case pb.Compare_CREATE:
		order = cmp.Compare(kv.GetCreateRevision(), c.GetCreateRevision())
	case pb.Compare_MOD:
		order = cmp.Compare(kv.GetModRevision(), c.GetModRevision())
	case pb.Compare_VERSION:
		order = cmp.Compare(kv.GetVersion(), c.GetVersion())
	case pb.Compare_LEASE:
		order = cmp.Compare(kv.GetLease(), c.GetLease())
	}
	switch c.GetResult() {
	case pb.Compare_EQUAL:
		return order == 0
	case pb.Compare_NOT_EQUAL:
		return order != 0
	case pb.Compare_GREATER:
		return order > 0
	case pb.Compare_LESS:
		return order < 0
	}
	return true
}
