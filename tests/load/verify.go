package load

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// The violations that [Run.Verify] reports, for use with errors.Is.
var (
	ErrAppliedTwice = errors.New("write applied more than once")
	ErrLost         = errors.New("acknowledged write lost")
	ErrDenied       = errors.New("write applied although reported as not applied")
)

// A write identifies the call that made it, since no two calls share a value.
type write struct{ key, value string }

// Verify stops the run and compares its record with every version of its keys,
// read through kv. It checks that no write was applied twice, that each
// acknowledged write was applied at the revision reported, and that no write
// was applied which the client denied: a Swap that took its else branch, or a
// call whose error satisfies notApplied, which may be nil. It also checks that
// each watch delivered every write once and in order.
//
// Heal the cluster first, and do not compact it during the run.
func (r *Run) Verify(ctx context.Context, kv clientv3.KV, notApplied func(error) bool) error {
	r.Stop()
	applied, err := history(ctx, kv, r.cfg.Prefix)
	if err != nil {
		return fmt.Errorf("read the history of %s: %w", r.cfg.Prefix, err)
	}
	maps.DeleteFunc(applied, func(w write, _ []int64) bool { return strings.HasPrefix(w.key, r.leasePrefix()) })
	if err := r.leases.Audit(ctx, kv); err != nil {
		return err
	}
	const shown = 10
	var violations []error
	for _, w := range r.allWatches() {
		if err := w.verify(ctx, applied); err != nil {
			violations = append(violations, fmt.Errorf("watch created on member %x: %w", w.member, err))
		}
	}
	for _, call := range r.calls {
		if call.Kind == Get {
			continue
		}
		revisions := applied[write{call.key, call.value}]
		if err := judge(call, revisions, notApplied); err != nil {
			violations = append(violations, fmt.Errorf("%w: %v of %s at %s (error: %w) is in the store at revisions %v",
				err, call.Kind, call.key, call.Start.Format("15:04:05.000"), call.Err, revisions))
		}
	}
	if len(violations) > shown {
		violations = append(violations[:shown], fmt.Errorf("and %d more", len(violations)-shown))
	}
	return errors.Join(violations...)
}

func judge(call Call, revisions []int64, notApplied func(error) bool) error {
	acknowledged := call.Err == nil && !call.refused
	denied := call.refused || call.Err != nil && notApplied != nil && notApplied(call.Err)
	switch {
	case len(revisions) > 1:
		return ErrAppliedTwice
	case acknowledged && (len(revisions) == 0 || revisions[0] != call.revision):
		return ErrLost
	case denied && len(revisions) > 0:
		return ErrDenied
	}
	return nil
}

// history returns the revisions at which each write under prefix was applied.
// It steps back until it has seen version 1 of every key, so a write cannot
// hide behind a later one.
func history(ctx context.Context, kv clientv3.KV, prefix string) (map[write][]int64, error) {
	latest, err := kv.Get(ctx, prefix, clientv3.WithPrefix())
	if err != nil {
		return nil, err
	}
	applied := map[write][]int64{}
	for versions := latest.Kvs; len(versions) > 0; {
		var lookups []clientv3.Op
		for _, v := range versions {
			w := write{string(v.Key), string(v.Value)}
			applied[w] = append(applied[w], v.ModRevision)
			if v.Version > 1 {
				lookups = append(lookups, clientv3.OpGet(w.key, clientv3.WithRev(v.ModRevision-1)))
			}
		}
		if versions, err = getAll(ctx, kv, lookups); err != nil {
			return nil, err
		}
	}
	return applied, nil
}

func getAll(ctx context.Context, kv clientv3.KV, gets []clientv3.Op) (found []*mvccpb.KeyValue, err error) {
	for batch := range slices.Chunk(gets, opsPerTxn) {
		resp, err := kv.Txn(ctx).Then(batch...).Commit()
		if err != nil {
			return nil, err
		}
		for _, op := range resp.Responses {
			found = append(found, op.GetResponseRange().GetKvs()...)
		}
	}
	return found, nil
}
