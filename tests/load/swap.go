package load

import (
	"context"
	"errors"
	"strconv"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// opsPerTxn stays under the 128 operations that etcd allows.
const opsPerTxn = 100

// initialValue is in each swap key before any call has written it.
const initialValue = "initial"

// A swapKey is a key and the mod revision it is believed to have.
type swapKey struct {
	name     string
	revision int64
}

func swapKeyName(prefix string, n int) string { return prefix + "swap/" + strconv.Itoa(n) }

// createSwapKeys creates enough keys for every Swap to hang until the standard deadline.
// After that, Swaps wait for a key.
func createSwapKeys(ctx context.Context, cli *clientv3.Client, cfg Config) (chan swapKey, error) {
	count := 2*int(float64(max(cfg.Swaps, 0))*min(cfg.Deadline, StandardDeadline).Seconds()) + opsPerTxn
	keys := make(chan swapKey, count)
	for first := 0; first < count; first += opsPerTxn {
		var puts []clientv3.Op
		for n := first; n < min(first+opsPerTxn, count); n++ {
			puts = append(puts, clientv3.OpPut(swapKeyName(cfg.Prefix, n), initialValue))
		}
		unused := clientv3.Compare(clientv3.Version(swapKeyName(cfg.Prefix, first)), "=", 0)
		resp, err := cli.Txn(ctx).If(unused).Then(puts...).Commit()
		if err != nil {
			return nil, err
		}
		if !resp.Succeeded {
			return nil, errors.New("prefix " + cfg.Prefix + " is in use")
		}
		for _, put := range puts {
			keys <- swapKey{string(put.KeyBytes()), resp.Header.Revision}
		}
	}
	return keys, nil
}

func (r *Run) swap(ctx context.Context, cli clientv3.KV, call *Call) error {
	var key swapKey
	select {
	case key = <-r.idleKeys:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { r.idleKeys <- key }()

	call.key = key.name
	resp, err := cli.Txn(ctx).
		If(clientv3.Compare(clientv3.ModRevision(key.name), "=", key.revision)).
		Then(clientv3.OpPut(key.name, call.value)).
		Else(clientv3.OpGet(key.name)).
		Commit()
	if err != nil {
		return err
	}
	if resp.Succeeded {
		key.revision, call.revision = resp.Header.Revision, resp.Header.Revision
		return nil
	}
	// An earlier Swap that failed was applied after all.
	call.refused = true
	for _, kv := range resp.Responses[0].GetResponseRange().GetKvs() {
		key.revision = kv.ModRevision
	}
	return nil
}
