package client_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/tests/fake"
)

// together makes the calls in order, within a moment, and returns their errors.
func (r *rig) together(n int, call func(i int) error) []error {
	errs := make([]error, n)
	var calls sync.WaitGroup
	for i := range n {
		calls.Go(func() { errs[i] = call(i) })
		time.Sleep(time.Microsecond)
	}
	calls.Wait()
	return errs
}

func TestIdenticalReadsShareARequestButNotAReply(t *testing.T) {
	for name, opts := range map[string][]clientv3.OpOption{
		"a list":       {clientv3.WithFromKey()},
		"a key":        nil,
		"serializable": {clientv3.WithSerializable()},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.batching()
				r.cluster.SetHook(refusing(func(_ context.Context, keys []string) error {
					assert.Len(r, keys, 1)
					return nil
				}))
				r.must(errors.Join(r.together(crowd, func(int) error {
					resp, err := r.cli.Get(r.Context(), "1", opts...)
					if err == nil {
						assert.Equal(r, "1", string(resp.Kvs[0].Value))
						assert.Positive(r, resp.Header.Revision)
						resp.Kvs[0].Value[0], resp.Kvs[0].Key, resp.Header.Revision = 'x', nil, 0
					}
					return err
				})...))
				assert.Equal(r, 3, r.cluster.Calls(get, batch))
			})
		})
	}
}

func TestAReadNeverJoinsARequestThatHasLeft(t *testing.T) {
	simulate(t, func(r *rig) {
		r.batching()
		r.cluster.SetHook(func(_ context.Context, c fake.Call) (any, error) {
			if c.Method != put {
				defer time.Sleep(oneTrip) // it has read by then
			}
			return c.Serve()
		})
		var readers sync.WaitGroup
		for range 200 {
			written, err := r.cli.Put(r.Context(), "1", "v")
			r.must(err)
			readers.Go(func() {
				resp, err := r.cli.Get(r.Context(), "1", clientv3.WithFromKey())
				assert.True(r, err == nil && resp.Kvs[0].ModRevision >= written.Header.Revision, "a stale read: %v", err)
			})
			time.Sleep(oneTrip / 10)
		}
		readers.Wait()
		assert.Less(r, r.cluster.Calls(get, batch), 100)
	})
}

func TestSmallRangesAndListsOfReadsAreBatched(t *testing.T) {
	simulate(t, func(r *rig) {
		r.batching()
		r.cluster.SetHook(holdFor(oneTrip))
		only := func(key string) clientv3.OpOption { return clientv3.WithRange(key + "\x00") }
		for name, read := range map[string]func(key string) clientv3.Op{
			"a limit":        func(key string) clientv3.Op { return clientv3.OpGet(key, only(key), clientv3.WithLimit(5)) },
			"known as small": func(key string) clientv3.Op { return clientv3.OpGet(key, only(key)) },
			"a Txn": func(key string) clientv3.Op {
				return clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpGet("0"), clientv3.OpGet(key)}, nil)
			},
		} {
			var before int
			for range 2 {
				before = r.cluster.Calls(get, batch)
				r.must(errors.Join(r.together(crowd, func(i int) error {
					resp, err := r.cli.Do(r.Context(), read(fmt.Sprint(i)))
					got := (*pb.RangeResponse)(resp.Get())
					if txn := resp.Txn(); txn != nil && assert.True(r, txn.Succeeded) && assert.Len(r, txn.Responses, 2) {
						got = txn.Responses[1].GetResponseRange()
					}
					assert.True(r, len(got.GetKvs()) == 1 && string(got.Kvs[0].Value) == fmt.Sprint(i), "%s of %d gave %v", name, i, got)
					return err
				})...))
			}
			assert.Less(r, r.cluster.Calls(get, batch)-before, 8, name)
		}
	})
}

func TestASlowRangeHoldsUpNoGet(t *testing.T) {
	simulate(t, func(r *rig) {
		r.batching()
		r.cluster.SetHook(refusing(func(_ context.Context, keys []string) error {
			if slices.Contains(keys, "slow") {
				time.Sleep(time.Second)
			}
			return nil
		}))
		r.must(errors.Join(r.together(crowd, func(i int) (err error) {
			if i%2 == 0 {
				_, err = r.cli.Get(r.Context(), "slow", clientv3.WithPrefix(), clientv3.WithCountOnly())
				return err
			}
			start := time.Now()
			_, err = r.cli.Get(r.Context(), fmt.Sprint(i))
			assert.LessOrEqual(r, time.Since(start), 2*oneTrip)
			return err
		})...))
	})
}

func TestReadsOfADistantClusterDoNotWait(t *testing.T) {
	for _, roundTrip := range []time.Duration{oneTrip, 80 * time.Millisecond} {
		simulate(t, func(r *rig) {
			for _, m := range r.cluster.Members {
				m.SetDelay(roundTrip)
			}
			r.batching()
			r.read(time.Second)
			r.must(errors.Join(r.together(crowd, func(i int) error {
				start := time.Now()
				_, err := r.cli.Get(r.Context(), fmt.Sprint(i))
				assert.Equal(r, roundTrip, time.Since(start))
				return err
			})...))
		})
	}
}

func TestAServerThatRefusesBatchesGetsFew(t *testing.T) {
	for _, code := range []codes.Code{codes.Unimplemented, codes.Unknown, codes.PermissionDenied} {
		simulate(t, func(r *rig) {
			r.batching()
			r.cluster.SetHook(func(ctx context.Context, c fake.Call) (any, error) {
				if c.Method == batch {
					return nil, status.Error(code, "no such Txn here")
				}
				return holdFor(oneTrip)(ctx, c)
			})
			for range 60 {
				assert.Empty(r, r.getAll(r.patient))
				time.Sleep(time.Second)
			}
			assert.Equal(r, 3, r.cluster.Calls(batch))
		})
	}
}
