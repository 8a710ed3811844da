package checker

import (
	"context"

	"github.com/anishathalye/porcupine"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/retry"
)

// registers reads, writes, swaps and deletes keys, singly and by range.
type registers struct{ groups }

func newRegisters(r *run) *registers {
	return &registers{groups{run: r, name: "registers", history: map[int][]porcupine.Operation{}}}
}

// view is what a read returned, with the mod revisions that a swap compares.
type view struct {
	values    state
	revisions [groupKeys]int64
}

func viewOf(kvs ...*mvccpb.KeyValue) (v view) {
	for _, kv := range kvs {
		if kv != nil {
			i := kv.Key[len(kv.Key)-1] - '0'
			v.values[i], v.revisions[i] = string(kv.Value), kv.ModRevision
		}
	}
	return v
}

// Each operation takes the choices from its own up to the next one's.
const chooseGet, chooseRange, choosePut, chooseSwap, chooseDelete, chooseDeleteRange, choices = 0, 3, 5, 7, 10, 11, 12

func (h *registers) step(ctx context.Context, w *worker) { h.operate(ctx, w, w.random.IntN(choices)) }

func (h *registers) operate(ctx context.Context, w *worker, choice int) {
	g, i, all := h.next(), w.random.IntN(groupKeys), mask{true, true, true}
	var one mask
	one[i] = true
	in := input{writes: one}
	in.values[i] = w.unique()
	switch {
	case choice < chooseRange:
		h.read(ctx, w, g, one, clientv3.OpGet(g.key(i)))
	case choice < choosePut:
		h.read(ctx, w, g, all, clientv3.OpGet(g.prefix, clientv3.WithPrefix()))
	case choice < chooseSwap:
		in.name = "put"
		h.write(ctx, w, g, in, in.values[i], clientv3.OpPut(g.key(i), in.values[i], clientv3.WithPrevKV()))
	case choice < chooseDelete:
		// Values are unique, so to compare a mod revision is to compare the value.
		if seen, ok := h.read(ctx, w, g, one, clientv3.OpGet(g.key(i))); ok {
			in.name, in.compares, in.expected = "swap", one, seen.values
			h.write(ctx, w, g, in, in.values[i], swapOp(g, in, seen))
		}
	case choice < chooseDeleteRange:
		h.write(ctx, w, g, input{name: "delete", writes: one}, "", clientv3.OpDelete(g.key(i), clientv3.WithPrevKV()))
	default:
		h.write(ctx, w, g, input{name: "delete range", writes: all}, "", clientv3.OpDelete(g.prefix, clientv3.WithPrefix(), clientv3.WithPrevKV()))
	}
}

// swapOp is Kubernetes' update, on one or several keys.
func swapOp(g group, in input, seen view) clientv3.Op {
	var compares []clientv3.Cmp
	var puts, gets []clientv3.Op
	for i := range groupKeys {
		if in.writes[i] {
			compares = append(compares, clientv3.Compare(clientv3.ModRevision(g.key(i)), "=", seen.revisions[i]))
			puts = append(puts, clientv3.OpPut(g.key(i), in.values[i], clientv3.WithPrevKV()))
			gets = append(gets, clientv3.OpGet(g.key(i)))
		}
	}
	return clientv3.OpTxn(compares, puts, gets)
}

func (h *groups) read(ctx context.Context, w *worker, g group, keys mask, op clientv3.Op) (view, bool) {
	start := w.now()
	resp, err := w.cli.Do(ctx, op)
	if !w.read(err) {
		return view{}, false
	}
	_, _, seen := interpret(resp)
	h.record(g, w, input{name: "read"}, output{succeeded: true, observes: keys, seen: seen.values}, start, w.now())
	return seen, true
}

// write runs an operation that reports the earlier values of the keys it writes.
func (h *groups) write(ctx context.Context, w *worker, g group, in input, value string, op clientv3.Op) {
	out := output{unknown: true}
	entry, err := w.attempt(ctx, value, g.keys(in.writes), func(ctx context.Context) (*pb.ResponseHeader, bool, error) {
		resp, err := w.cli.Do(ctx, op)
		if err != nil {
			return nil, false, err
		}
		header, succeeded, seen := interpret(resp)
		out = output{succeeded: succeeded, observes: in.writes, seen: seen.values}
		return header, succeeded, nil
	})
	if err == nil || entry.Outcome != retry.NotApplied {
		h.record(g, w, in, out, entry.Start, entry.End)
	}
}

func interpret(resp clientv3.OpResponse) (header *pb.ResponseHeader, succeeded bool, seen view) {
	switch {
	case resp.Get() != nil:
		return resp.Get().Header, true, viewOf(resp.Get().Kvs...)
	case resp.Put() != nil:
		return resp.Put().Header, true, viewOf(resp.Put().PrevKv)
	case resp.Del() != nil:
		return resp.Del().Header, resp.Del().Deleted == int64(len(resp.Del().PrevKvs)), viewOf(resp.Del().PrevKvs...)
	}
	var kvs []*mvccpb.KeyValue
	for _, r := range resp.Txn().Responses {
		kvs = append(append(kvs, r.GetResponsePut().GetPrevKv()), r.GetResponseRange().GetKvs()...)
	}
	return resp.Txn().Header, resp.Txn().Succeeded, viewOf(kvs...)
}
