package client_test

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/tests/fake"
)

const (
	batch   = pb.KV_Txn_FullMethodName
	crowd   = 40
	oneTrip = 2 * time.Millisecond
)

// batching connects, and stores keys "0", "1" and so on, each with its name as its value.
func (r *rig) batching() {
	r.connect(client.WithReadBatching())
	for i := range crowd {
		_, err := r.cli.Put(r.Context(), fmt.Sprint(i), fmt.Sprint(i))
		r.must(err)
	}
}

// getAll reads every key at once, each in the context that ctxFor gives, and returns the errors.
func (r *rig) getAll(ctxFor func(key string) context.Context) map[string]error {
	var mu sync.Mutex
	var gets sync.WaitGroup
	failed := map[string]error{}
	for i := range crowd {
		key := fmt.Sprint(i)
		ctx := ctxFor(key)
		gets.Go(func() {
			resp, err := r.cli.Get(ctx, key)
			if err != nil {
				mu.Lock()
				defer mu.Unlock()
				failed[key] = err
			} else if string(resp.Kvs[0].Value) != key || resp.Header.Revision < crowd {
				r.Errorf("Get(%s) = %v", key, resp)
			}
		})
		time.Sleep(time.Microsecond) // in order
	}
	gets.Wait()
	return failed
}

func (r *rig) patient(string) context.Context { return r.within(time.Second) }

// refusing delays each call, and fails those for which refuse returns an error.
func refusing(refuse func(ctx context.Context, keys []string) error) fake.Hook {
	return func(ctx context.Context, c fake.Call) (any, error) {
		var keys []string
		switch req := c.Request.(type) {
		case *pb.RangeRequest:
			keys = []string{string(req.Key)}
		case *pb.TxnRequest:
			for _, op := range req.Success {
				keys = append(keys, string(op.GetRequestRange().Key))
			}
		}
		if err := refuse(ctx, keys); err != nil {
			return nil, err
		}
		return holdFor(oneTrip)(ctx, c)
	}
}

func TestWaitingGetsShareOneRequestAndALoneOneDoesNotWait(t *testing.T) {
	simulate(t, func(r *rig) {
		r.batching()
		r.cluster.SetHook(holdFor(oneTrip))
		start := time.Now()
		_, err := r.cli.Get(r.Context(), "0")
		r.expect(err == nil && time.Since(start) == oneTrip, "a lone Get took %v: %v", time.Since(start), err)
		r.expect(len(r.getAll(r.patient)) == 0, "Gets failed")
		r.expect(r.cluster.Calls(get) == 3 && r.cluster.Calls(batch) == 1, "%d Gets, %d batches", r.cluster.Calls(get), r.cluster.Calls(batch))
	})
}

func TestBatchedGetsKeepTheirOwnErrors(t *testing.T) {
	simulate(t, func(r *rig) {
		r.batching()
		r.cluster.SetHook(refusing(func(_ context.Context, keys []string) error {
			if len(keys) > 5 {
				return rpctypes.ErrGRPCTooManyOps
			}
			if slices.Contains(keys, "7") {
				return rpctypes.ErrGRPCPermissionDenied
			}
			return nil
		}))
		for range 6 {
			failed := r.getAll(r.patient)
			r.expect(len(failed) == 1 && failed["7"] == rpctypes.ErrPermissionDenied, "failed: %v", failed)
		}
		before := r.cluster.Calls(get)
		r.getAll(r.patient)
		r.expect(r.cluster.Calls(get)-before < crowd/2, "batches did not shrink to the server's limit")
	})
}

func TestBatchedGetsKeepTheirOwnDeadlines(t *testing.T) {
	simulate(t, func(r *rig) {
		r.batching()
		r.cluster.SetHook(holdFor(oneTrip))
		// The third Get is the one that sends the batch.
		failed := r.getAll(func(key string) context.Context {
			if key == "2" || key == "9" {
				return r.within(3 * oneTrip / 2)
			}
			return r.patient(key)
		})
		r.expect(len(failed) == 2 && failed["2"] == context.DeadlineExceeded && failed["9"] == context.DeadlineExceeded, "failed: %v", failed)
	})
}

func TestBatchedGetsKeepTheirOwnMetadata(t *testing.T) {
	simulate(t, func(r *rig) {
		r.batching()
		tenant := func(key string) string { return fmt.Sprint(len(key)) }
		r.cluster.SetHook(refusing(func(ctx context.Context, keys []string) error {
			for _, key := range keys {
				if got := metadata.ValueFromIncomingContext(ctx, "tenant"); len(got) != 1 || got[0] != tenant(key) {
					r.Errorf("key %s was read as tenant %v", key, got)
				}
			}
			return nil
		}))
		failed := r.getAll(func(key string) context.Context {
			return metadata.AppendToOutgoingContext(r.patient(key), "tenant", tenant(key))
		})
		r.expect(len(failed) == 0 && r.cluster.Calls(batch) > 0, "failed: %v", failed)
	})
}

func TestBatchesAreHedged(t *testing.T) {
	simulate(t, func(r *rig) {
		r.batching()
		r.cluster.SetHook(holdFor(oneTrip))
		r.cluster.Members[1].SetFaults(fake.Blackholed)
		r.cluster.Members[2].SetFaults(fake.Blackholed)
		start := time.Now()
		failed := r.getAll(r.patient)
		r.expect(len(failed) == 0 && time.Since(start) < 150*time.Millisecond, "took %v, failed: %v", time.Since(start), failed)
	})
}

func TestBatchedGetsGiveUpWhenOthersDo(t *testing.T) {
	simulate(t, func(r *rig) {
		r.batching()
		r.cluster.SetFaults(fake.Down)
		start := time.Now()
		failed := r.getAll(func(string) context.Context { return r.Context() })
		r.expect(len(failed) == crowd && time.Since(start).Round(time.Second) == 30*time.Second, "%d failed after %v", len(failed), time.Since(start))
	})
}

type userKey struct{}

// contextUser sends the user in the call's context, or root if there is none.
type contextUser struct{}

func (contextUser) RequireTransportSecurity() bool { return false }

func (contextUser) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	user, _ := ctx.Value(userKey{}).(string)
	return map[string]string{"user": cmp.Or(user, "root")}, nil
}

func TestBatchedGetsKeepTheirOwnIdentity(t *testing.T) {
	simulate(t, func(r *rig) {
		r.cfg.DialOptions = append(r.cfg.DialOptions, grpc.WithPerRPCCredentials(contextUser{}))
		r.batching()
		r.cluster.SetHook(refusing(func(ctx context.Context, keys []string) error {
			user := metadata.ValueFromIncomingContext(ctx, "user")[0]
			r.expect(len(keys) < 2 || user == "root", "a batch was sent as %s", user)
			if user == "mallory" {
				return rpctypes.ErrGRPCPermissionDenied
			}
			return nil
		}))
		for round := range 2 {
			batches := r.cluster.Calls(batch)
			failed := r.getAll(func(key string) context.Context {
				return context.WithValue(r.patient(key), userKey{}, map[int]string{1: "alice", 2: "mallory"}[len(key)])
			})
			r.expect(len(failed) == crowd-10, "%d of mallory's %d Gets were refused", len(failed), crowd-10)
			r.expect(round == 0 || r.cluster.Calls(batch) == batches, "Gets that cannot share a reply are still batched")
		}
		type unread struct{}
		batches := r.cluster.Calls(batch)
		r.getAll(func(key string) context.Context { return context.WithValue(r.patient(key), unread{}, key) })
		r.expect(r.cluster.Calls(batch) > batches, "a value that nothing reads has stopped the batching")
	})
}
