// Package receipt makes writes exactly-once. Each runs inside a guarded Txn that requires a
// receipt key to be unchanged and changes it. So a write is applied at most once however
// often it is sent, and the key then says which write it was, and at which revision.
//
// The format is stored in etcd and described in the manual. Keys are
// PREFIX/v1/LEASE/SLOT; values are a count of the slot's writes.
package receipt

import (
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/unary"
)

type layer struct {
	next     unary.Sender
	pool     *pool.Pool
	slots    *slots
	reserved rpc.Span
	maxTries uint
}

// Over returns the layer. maxTries bounds the receipts that one write may find changed by others.
func Over(next unary.Sender, ch *channel.Channel, prefix string, maxTries uint) unary.Sender {
	prefix = strings.TrimRight(prefix, "/") + "/v1"
	return &layer{
		next: next, pool: ch.Pool, slots: newSlots(next, ch, prefix+"/"), maxTries: maxTries,
		reserved: rpc.Span{Key: []byte(prefix + "/"), End: []byte(prefix + "0")},
	}
}

func (l *layer) Send(r *unary.Request) unary.Result {
	if r.Plan.Kind == rpc.Write && r.Plan.Typed {
		if op := rpc.AsOp(r.Message); op != nil {
			return l.sendOp(r, op)
		}
	}
	return l.next.Send(r)
}

func (l *layer) sendOp(r *unary.Request, op *pb.RequestOp) unary.Result {
	if l.touchedBy(op) {
		return unary.Result{Err: status.Errorf(codes.InvalidArgument, "the write covers %q, where this client keeps its receipts", l.slots.prefix)}
	}
	s, err := l.slots.take(r.Ctx)
	if err != nil {
		return unary.Result{Err: err}
	}
	defer l.slots.giveBack(s)
	w := write{layer: l, request: r, op: op, slot: s}
	err = w.run()
	if err == errNoRoom {
		return l.next.Send(r) // without a receipt, and so at most once
	}
	w.result.Err = err
	return w.result
}

func (l *layer) touchedBy(op *pb.RequestOp) bool {
	if written, ok := rpc.WrittenBy(op); ok {
		return written.Overlaps(l.reserved)
	}
	txn := op.GetRequestTxn()
	return slices.ContainsFunc(txn.GetSuccess(), l.touchedBy) || slices.ContainsFunc(txn.GetFailure(), l.touchedBy)
}
