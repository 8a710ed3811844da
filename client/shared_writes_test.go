package client_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/fake"
)

// putAll writes keys "0", "1" and so on at once, and returns each call's error and recorded outcome.
func (r *rig) putAll(ctxFor func(i int) context.Context) ([]error, []retry.Outcome) {
	outcomes := make([]retry.Outcome, crowd)
	return r.together(crowd, func(i int) error {
		ctx, recorder := retry.WithRecorder(ctxFor(i))
		_, err := r.cli.Put(ctx, fmt.Sprint(i), "v")
		outcomes[i] = recorder.Last().Outcome
		return err
	}), outcomes
}

func (r *rig) inAMinute(int) context.Context { return r.within(time.Minute) }

// expectTrueOutcomes holds each caller's outcome against the store.
func (r *rig) expectTrueOutcomes(outcomes []retry.Outcome) {
	r.Helper()
	for i, outcome := range outcomes {
		allowed := map[retry.Outcome][]int64{retry.Applied: {1}, retry.NotApplied: {0}, retry.Unknown: {0, 1}}[outcome]
		assert.Contains(r, allowed, r.cluster.Store.Version(fmt.Sprint(i)), "key %d, %v", i, outcome)
	}
}

func writesKey(c fake.Call, key string) bool {
	txn, _ := c.Request.(*pb.TxnRequest)
	lone, _ := c.Request.(*pb.PutRequest)
	return string(lone.GetKey()) == key || slices.ContainsFunc(txn.GetSuccess(), func(op *pb.RequestOp) bool { return string(op.GetRequestPut().GetKey()) == key })
}

func TestWaitingWritesOfDistinctKeysShareATxn(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect(client.WithWriteBatching())
		r.cluster.SetHook(holdFor(oneTrip))
		errs, outcomes := r.putAll(r.inAMinute)
		r.must(errors.Join(errs...))
		r.expectTrueOutcomes(outcomes)
		assert.Equal(r, 3, r.cluster.Calls(put, batch))

		r.must(errors.Join(r.together(crowd, func(int) error {
			_, err := r.cli.Put(r.Context(), "same", "v")
			return err
		})...))
		assert.EqualValues(r, crowd, r.cluster.Store.Version("same"))
		assert.EqualValues(r, 1+3+crowd, r.cluster.Store.Revision(), "writes of one key shared a revision")

		r.must(errors.Join(r.together(2*crowd, func(i int) error {
			resp, err := r.cli.Delete(r.Context(), fmt.Sprint(i))
			assert.True(r, err == nil && (resp.Deleted == 1) == (i < crowd), "Delete(%d) = %v", i, resp)
			return err
		})...))
		assert.Equal(r, 2, r.cluster.Calls(pb.KV_DeleteRange_FullMethodName))
	})
}

func TestARefusedWriteFailsNobodyElse(t *testing.T) {
	for _, refusal := range []error{rpctypes.ErrGRPCLeaseNotFound, rpctypes.ErrGRPCPermissionDenied} {
		simulate(t, func(r *rig) {
			r.connect(client.WithWriteBatching())
			r.cluster.SetHook(func(ctx context.Context, c fake.Call) (any, error) {
				if writesKey(c, "7") {
					return nil, refusal
				}
				return holdFor(oneTrip)(ctx, c)
			})
			errs, outcomes := r.putAll(r.inAMinute)
			assert.Equal(r, rpctypes.Error(refusal), errs[7])
			r.must(errors.Join(slices.Delete(errs, 7, 8)...))
			r.expectTrueOutcomes(outcomes)
		})
	}
}

func TestABatchWithAnUnknownOutcomeIsNeitherRepeatedNorSplit(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect(client.WithWriteBatching())
		r.cluster.SetHook(func(ctx context.Context, c fake.Call) (any, error) {
			resp, err := holdFor(oneTrip)(ctx, c)
			if c.Method == batch {
				return nil, rpctypes.ErrGRPCTimeout
			}
			return resp, err
		})
		errs, outcomes := r.putAll(r.inAMinute)
		assert.Equal(r, slices.Repeat([]error{rpctypes.ErrTimeout}, crowd-2), errs[2:])
		r.expectTrueOutcomes(outcomes)
		assert.Equal(r, 3, r.cluster.Calls(put, batch))
	})
}

func TestAWriteThatIsGivenUpWhileItsBatchIsHeldIsNeverSent(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect(client.WithWriteBatching())
		r.cluster.Elect(nil)
		time.AfterFunc(2*time.Second, func() { r.cluster.Elect(r.follower) })
		errs, outcomes := r.putAll(func(i int) context.Context { return r.within([]time.Duration{time.Second, time.Minute}[i%2]) })
		for i, err := range errs {
			assert.Equal(r, []error{context.DeadlineExceeded, nil}[i%2], err, "key %d", i)
			assert.Equal(r, []retry.Outcome{retry.NotApplied, retry.Applied}[i%2], outcomes[i], "key %d", i)
		}
		r.expectTrueOutcomes(outcomes)
	})
}

func TestACallerWhoGivesUpInFlightFailsNobodyElse(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect(client.WithWriteBatching())
		r.cluster.SetHook(holdFor(oneTrip))
		errs, outcomes := r.putAll(func(i int) context.Context {
			if i == 2 { // the first of the batch, which follows a read
				return r.within(5 * oneTrip / 2)
			}
			return r.inAMinute(i)
		})
		assert.Equal(r, retry.Unknown, outcomes[2])
		r.must(errors.Join(slices.Delete(errs, 2, 3)...))
		assert.Equal(r, 3, r.cluster.Calls(put, batch))
	})
}
