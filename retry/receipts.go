package retry

import (
	"bytes"
	"slices"
	"strconv"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// receipts makes writes exactly-once. Each runs inside a guarded Txn that requires a
// receipt key to be unchanged and changes it. So a write is applied at most once however
// often it is sent, and the key then says which write it was, and at which revision.
//
// The format is stored in etcd and described in the manual. Keys are
// PREFIX/v1/LEASE/SLOT; values are a count of the slot's writes.
type receipts struct {
	*slots
	reserved span
}

func newReceipts(caller *Caller, prefix string) *receipts {
	home := strings.TrimRight(prefix, "/") + "/v1/"
	return &receipts{slots: newSlots(caller, home), reserved: span{[]byte(home), []byte(strings.TrimSuffix(home, "/") + "0")}}
}

func (r *receipts) run(c *call, op *pb.RequestOp, reply any) error {
	if r.touchedBy(op) {
		return status.Errorf(codes.InvalidArgument, "the write covers %q, where this client keeps its receipts", r.home)
	}
	s, err := r.take(c.ctx)
	if err != nil {
		return err
	}
	defer r.giveBack(s)
	method, req, plan := c.method, c.req, c.plan
	defer func() { c.method = method }()
	// What etcd refuses only for its receipt is sent without, and so at most once.
	bare := func() error {
		c.method, c.req, c.plan = method, req, plan
		return c.runWithoutReceipt(reply)
	}
	for tries := uint(0); ; tries++ {
		if s.key == nil {
			if err := r.open(c, s); is(err, rpctypes.ErrGRPCNoSpace) {
				return bare()
			} else if err != nil {
				return err
			}
		}
		c.method, c.plan.resend = pb.KV_Txn_FullMethodName, freely
		settled, err := r.write(c, s, op, reply)
		switch {
		case !c.doubtful && exceedsLimits(err):
			return bare()
		case is(err, rpctypes.ErrGRPCNoSpace) && c.failures == 0 && c.unchanged(s):
			// A full database takes no receipt, but must take the deletes that free it.
			// The only attempt has ended, and it left no mark.
			c.doubtful = false
			return bare()
		case is(err, rpctypes.ErrGRPCPermissionDenied):
			if denied := r.open(c, s); status.Code(denied) == codes.PermissionDenied {
				return denied
			}
			return err
		case err != nil || settled:
			return err
		case tries >= c.cfg.MaxAttempts:
			return status.Errorf(codes.Aborted, "something keeps changing the receipts under %q", r.home)
		}
	}
}

// write sends op under the slot's present revision. If it returns neither true nor an
// error, the slot had changed, and op is proven not to have been applied.
func (r *receipts) write(c *call, s *slot, op *pb.RequestOp, reply any) (settled bool, err error) {
	s.writes++
	mark := strconv.AppendUint(nil, s.writes, 10)
	sent, before := *s, max(s.revision, c.pool.Revision())
	switch {
	case checksTxnsFully(c.pool.View()):
	case op.GetRequestPut() != nil:
		err = c.checkPut(s, op.GetRequestPut())
	case op.GetRequestTxn() != nil:
		settled, err = c.writeUnnested(s, op.GetRequestTxn(), mark, reply)
	}
	if settled || err != nil {
		return settled, err
	}
	c.req = &pb.TxnRequest{
		Compare: []*pb.Compare{modRevisionIs(s.key, s.revision)},
		// The receipt comes last, so that op's own reads do not see it, and at the top
		// level, since the quota of older etcd versions overlooks nested puts.
		Success: []*pb.RequestOp{op, putOp(s.key, mark, s.lease)},
		Failure: []*pb.RequestOp{getOp(s.key)},
	}
	resp := &pb.TxnResponse{}
	if err := c.run(resp); err != nil {
		return false, err
	}
	if resp.GetSucceeded() {
		s.advance(resp.GetHeader())
		return true, c.unwrap(reply, resp.GetResponses()[0], resp.GetHeader())
	}

	receipt := receiptIn(resp)
	if s.see(receipt); receipt.GetLease() != s.lease {
		s.key = nil
	}
	if !c.doubtful {
		return false, nil
	}
	if receipt.GetVersion() != sent.version+1 || receipt.GetCreateRevision() > sent.revision {
		// The receipt was deleted or overwritten, perhaps after the lost attempt had left its mark.
		if receipt, err = c.successor(sent.key, sent.revision, before, resp.GetHeader().GetRevision()); err != nil {
			return false, err
		}
	}
	if !bytes.Equal(receipt.GetValue(), mark) {
		c.doubtful = false
		return false, nil
	}
	rebuilt, err := rebuild(c.readAt, op, receipt.GetModRevision(), sent.key)
	if err != nil {
		return true, c.replyUnavailable(err)
	}
	resp.Header.Revision = receipt.GetModRevision()
	return true, c.unwrap(reply, rebuilt, resp.GetHeader())
}

// unchanged reports whether the slot's key is proven to be as last seen.
func (c *call) unchanged(s *slot) bool {
	resp, err := c.readAt(&pb.RangeRequest{Key: s.key})
	return err == nil && len(resp.GetKvs()) == 1 && resp.GetKvs()[0].GetModRevision() == s.revision
}

// successor bisects the key's history for what replaced its version of the given mod
// revision, which happened no later than revision last. Nil is a deletion, or a change
// at or before revision first, which no attempt can have made.
func (c *call) successor(key []byte, modRevision, first, last int64) (*mvccpb.KeyValue, error) {
	at := func(revision int64) (*mvccpb.KeyValue, error) {
		resp, err := c.readAt(&pb.RangeRequest{Key: key, Revision: revision})
		if len(resp.GetKvs()) == 0 {
			return nil, err
		}
		return resp.GetKvs()[0], nil
	}
	for last-first > 1 {
		middle := first + (last-first)/2
		kv, err := at(middle)
		if err != nil {
			return nil, err
		}
		if kv.GetModRevision() == modRevision {
			first = middle
		} else {
			last = middle
		}
	}
	return at(last)
}

func (c *call) readAt(req *pb.RangeRequest) (*pb.RangeResponse, error) {
	resp := &pb.RangeResponse{}
	return resp, c.aside(pb.KV_Range_FullMethodName, req).run(resp)
}

func (r *receipts) touchedBy(op *pb.RequestOp) bool {
	if written, ok := writtenBy(op); ok {
		return written.overlaps(r.reserved)
	}
	txn := op.GetRequestTxn()
	return slices.ContainsFunc(txn.GetSuccess(), r.touchedBy) || slices.ContainsFunc(txn.GetFailure(), r.touchedBy)
}

func exceedsLimits(err error) bool {
	if err == nil {
		return false
	}
	message := RuleFor(err).Message
	return is(err, rpctypes.ErrGRPCTooManyOps) || is(err, rpctypes.ErrGRPCRequestTooLarge) || message == sendLimitMessage || message == receiveLimitMessage
}

// receiptIn returns the key that a Txn read last, or nil if it does not exist.
func receiptIn(resp *pb.TxnResponse) *mvccpb.KeyValue {
	if n := len(resp.GetResponses()); n > 0 {
		if kvs := resp.GetResponses()[n-1].GetResponseRange().GetKvs(); len(kvs) > 0 {
			return kvs[0]
		}
	}
	return nil
}
