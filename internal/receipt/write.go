package receipt

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/unary"
)

// errNoRoom means that etcd refuses the write only for its receipt, and has not applied it.
var errNoRoom = errors.New("no room for a receipt")

// write is one caller's write, over all the requests that it takes.
type write struct {
	*layer
	request *unary.Request
	op      *pb.RequestOp
	slot    *slot
	// result sums up the requests that could have applied op.
	result unary.Result
}

func (w *write) run() error {
	for tries := uint(0); ; tries++ {
		if w.slot.key == nil {
			if err := w.slots.open(w.request, w.slot); rpc.Is(err, rpctypes.ErrGRPCNoSpace) {
				return errNoRoom
			} else if err != nil {
				return err
			}
		}
		switch done, err := w.try(); {
		case done:
			return err
		case !w.result.Doubtful && rpc.ExceedsLimits(err) && w.request.Gate == nil: // a batch is split instead
			return errNoRoom
		case rpc.Is(err, rpctypes.ErrGRPCNoSpace) && !w.result.Repeated && w.slotUnchanged():
			// A full database takes no receipt, but must take the deletes that free it.
			// The only attempt has ended, and it left no mark.
			return errNoRoom
		case rpc.Is(err, rpctypes.ErrGRPCPermissionDenied):
			if denied := w.slots.open(w.request, w.slot); status.Code(denied) == codes.PermissionDenied {
				return denied
			}
			return err
		case err != nil:
			return err
		case tries >= w.maxTries:
			return status.Errorf(codes.Aborted, "something keeps changing the receipts under %q", w.slots.prefix)
		}
	}
}

// try sends op under the slot's present revision. If it returns neither true nor an
// error, the slot had changed, and op is proven not to have been applied.
func (w *write) try() (done bool, err error) {
	s := w.slot
	s.writes++
	mark := strconv.AppendUint(nil, s.writes, 10)
	sent, before := *s, max(s.revision, w.pool.Cluster.Revision())
	switch {
	case w.pool.View().ChecksTxnsFully():
	case w.op.GetRequestPut() != nil:
		err = w.checkPut(w.op.GetRequestPut())
	case w.op.GetRequestTxn() != nil:
		done, err = w.tryUnnested(w.op.GetRequestTxn(), mark)
	}
	if done || err != nil {
		return done, err
	}
	resp, err := w.send(&pb.TxnRequest{
		Compare: []*pb.Compare{rpc.ModRevisionIs(s.key, s.revision)},
		// The receipt comes last, so that op's own reads do not see it, and at the top
		// level, since the quota of older etcd versions overlooks nested puts.
		Success: []*pb.RequestOp{w.op, rpc.PutOp(s.key, mark, s.lease)},
		Failure: []*pb.RequestOp{rpc.GetOp(s.key)},
	})
	if err != nil {
		return false, err
	}
	if resp.GetSucceeded() {
		s.advance(resp.GetHeader())
		return true, w.reply(resp.GetResponses()[0], resp.GetHeader())
	}

	receipt := receiptIn(resp)
	s.see(receipt)
	if receipt.GetLease() != s.lease {
		s.key = nil
	}
	if !w.result.Doubtful {
		return false, nil
	}
	if receipt.GetVersion() != sent.version+1 || receipt.GetCreateRevision() > sent.revision {
		// The receipt was deleted or overwritten, perhaps after the lost attempt had left its mark.
		if receipt, err = w.successor(sent.key, sent.revision, before, resp.GetHeader().GetRevision()); err != nil {
			return false, err
		}
	}
	if !bytes.Equal(receipt.GetValue(), mark) {
		w.result.Doubtful = false
		return false, nil
	}
	rebuilt, err := rebuild(w.read, w.op, receipt.GetModRevision(), sent.key)
	if err != nil {
		return true, w.replyUnavailable(err)
	}
	resp.Header.Revision = receipt.GetModRevision()
	return true, w.reply(rebuilt, resp.GetHeader())
}

// send sends a Txn that may apply op.
func (w *write) send(txn *pb.TxnRequest) (*pb.TxnResponse, error) {
	resp := &pb.TxnResponse{}
	r := w.request.As(pb.KV_Txn_FullMethodName, txn, resp)
	r.Resendable = true
	result := w.next.Send(r)
	w.result.Doubtful, w.result.Repeated = w.result.Doubtful || result.Doubtful, w.result.Repeated || result.Repeated
	return resp, result.Err
}

func (w *write) read(req *pb.RangeRequest) (*pb.RangeResponse, error) {
	resp := &pb.RangeResponse{}
	return resp, w.next.Send(w.request.Aside(pb.KV_Range_FullMethodName, req, resp)).Err
}

// sendHarmless sends a write of the layer's own, which may run any number of times.
func sendHarmless(next unary.Sender, r *unary.Request) error {
	r.Resendable = true
	return next.Send(r).Err
}

func (w *write) reply(op *pb.ResponseOp, header *pb.ResponseHeader) error {
	if !rpc.Unwrap(w.request.Reply, op, header) {
		return w.replyUnavailable(fmt.Errorf("cannot fill a %T", w.request.Reply))
	}
	return nil
}

func (w *write) replyUnavailable(cause error) error {
	w.result.Applied = true
	return rpc.ReplyUnavailable(cause)
}

// slotUnchanged reports whether the slot's key is proven to be as last seen.
func (w *write) slotUnchanged() bool {
	resp, err := w.read(&pb.RangeRequest{Key: w.slot.key})
	return err == nil && len(resp.GetKvs()) == 1 && resp.GetKvs()[0].GetModRevision() == w.slot.revision
}

// successor bisects the key's history for what replaced its version of the given mod
// revision, which happened no later than revision last. Nil is a deletion, or a change
// at or before revision first, which no attempt can have made.
func (w *write) successor(key []byte, modRevision, first, last int64) (*mvccpb.KeyValue, error) {
	at := func(revision int64) (*mvccpb.KeyValue, error) {
		resp, err := w.read(&pb.RangeRequest{Key: key, Revision: revision})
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

// receiptIn returns the key that a Txn read last, or nil if it does not exist.
func receiptIn(resp *pb.TxnResponse) *mvccpb.KeyValue {
	if n := len(resp.GetResponses()); n > 0 {
		if kvs := resp.GetResponses()[n-1].GetResponseRange().GetKvs(); len(kvs) > 0 {
			return kvs[0]
		}
	}
	return nil
}
