package checker

import (
	"context"

	"github.com/anishathalye/porcupine"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// lists appends one element to two lists at once, and reads all lists in one Txn.
type lists struct{ groups }

func newLists(r *run) *lists {
	return &lists{groups{run: r, name: "lists", history: map[int][]porcupine.Operation{}}}
}

func (h *lists) step(ctx context.Context, w *worker) {
	g, keys := h.next(), mask{true, true, true}
	var gets []clientv3.Op
	for _, key := range g.keys(keys) {
		gets = append(gets, clientv3.OpGet(key))
	}
	seen, ok := h.read(ctx, w, g, keys, clientv3.OpTxn(nil, gets, nil))
	if !ok || w.random.IntN(3) == 0 {
		return
	}
	keys[w.random.IntN(groupKeys)] = false
	in, element := input{name: "append", compares: keys, writes: keys, expected: seen.values}, w.unique()
	for i := range in.values {
		in.values[i] = seen.values[i] + " " + element
	}
	h.write(ctx, w, g, in, element, swapOp(g, in, seen))
}
