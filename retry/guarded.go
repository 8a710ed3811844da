package retry

import (
	"bytes"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// guarded reports whether a Txn can change the store at most once, however often and
// however late it runs. That is so if it requires a key's mod revision to be some
// n > 0, success certainly changes that key, and failure only reads: no key ever
// returns to a mod revision that it has left. Revision 0 does not qualify, since a
// deleted key returns to that.
func guarded(r *pb.TxnRequest) bool {
	var failure txnShape
	if failure.add(&pb.TxnRequest{Failure: r.GetFailure()}); failure.writes {
		return false
	}
	return slices.ContainsFunc(r.GetCompare(), func(c *pb.Compare) bool {
		return c.GetTarget() == pb.Compare_MOD && c.GetResult() == pb.Compare_EQUAL &&
			c.GetModRevision() > 0 && len(c.GetRangeEnd()) == 0 &&
			slices.ContainsFunc(r.GetSuccess(), func(op *pb.RequestOp) bool {
				written, ok := writtenBy(op)
				return ok && written.contains(c.GetKey())
			})
	})
}

// span is a key or a range of keys, in etcd's notation: an empty end is the key alone,
// and a zero byte is all keys from it on.
type span struct{ key, end []byte }

func (s span) contains(key []byte) bool {
	if len(s.end) == 0 {
		return bytes.Equal(key, s.key)
	}
	return bytes.Compare(key, s.key) >= 0 && (bytes.Equal(s.end, []byte{0}) || bytes.Compare(key, s.end) < 0)
}

func (s span) overlaps(other span) bool {
	return s.contains(other.key) && other.contains(other.key) || other.contains(s.key) && s.contains(s.key)
}

// writtenBy returns the keys that a Put or a Delete touches.
func writtenBy(op *pb.RequestOp) (span, bool) {
	if put := op.GetRequestPut(); put != nil {
		return span{key: put.GetKey()}, true
	}
	del := op.GetRequestDeleteRange()
	return span{del.GetKey(), del.GetRangeEnd()}, del != nil
}
