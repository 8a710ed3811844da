package client_test

import (
	"context"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/fake"
)

func TestAWriteInDoubtIsNeverSentAgain(t *testing.T) {
	for name, loseReply := range map[string]func(*rig) error{
		"connection lost":   func(r *rig) error { r.leader.DropConns(); return nil },
		"member frozen":     func(r *rig) error { r.leader.SetFaults(fake.Blackholed); return nil },
		"canceled":          func(*rig) error { return status.Error(codes.Canceled, "context canceled") },
		"deadline exceeded": func(*rig) error { return status.Error(codes.DeadlineExceeded, "context deadline exceeded") },
		"timed out":         func(*rig) error { return rpctypes.ErrGRPCTimeout },
		"no space":          func(*rig) error { return rpctypes.ErrGRPCNoSpace },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.connect()
				r.leader.SetHook(on(put, func(_ context.Context, c fake.Call) (any, error) {
					resp, _ := c.Serve()
					return resp, loseReply(r)
				}))
				ctx := r.within(time.Minute)
				_, err := r.cli.Put(ctx, "k", "v")
				r.expect(ctx.Err() == nil && retry.OutcomeOf(err) == retry.Unknown, "%v: %v", retry.OutcomeOf(err), err)
				r.expect(r.cluster.Calls(put) == 1 && r.cluster.Store.Version("k") == 1, "sent %d times", r.cluster.Calls(put))
			})
		})
	}
}

func TestARefusedWriteGoesElsewhere(t *testing.T) {
	for _, refusal := range []error{rpctypes.ErrGRPCNoLeader, status.Error(codes.Unknown, "raft proposal dropped")} {
		simulate(t, func(r *rig) {
			r.connect()
			r.leader.SetHook(on(put, failWith(refusal)))
			_, err := r.cli.Put(r.within(time.Second), "k", "v")
			r.must(err)
			r.expect(r.leader.Calls(put) == 1 && r.cluster.Store.Version("k") == 1, "after %v: version %d", refusal, r.cluster.Store.Version("k"))
		})
	}
}

func TestAWriteIsHeldWhileThereIsNoLeader(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect()
		r.leader.SetFaults(fake.Down)
		time.Sleep(10 * time.Millisecond)
		ctx, recorder := retry.WithRecorder(r.within(time.Second))
		_, err := r.cli.Put(ctx, "k", "v")
		r.expect(err == context.DeadlineExceeded, "got %v", err)
		r.expect(recorder.Last().Outcome == retry.NotApplied && r.cluster.Calls(put) == 0, "recorded %+v", recorder.Last())

		time.AfterFunc(time.Second, func() { r.cluster.Elect(r.other) })
		_, err = r.cli.Put(r.within(1100*time.Millisecond), "k", "v")
		r.must(err)
		r.expect(r.cluster.Calls(put) == 1, "sent %d times", r.cluster.Calls(put))
	})
}

func TestASlowWriteSucceeds(t *testing.T) {
	for name, slowDown := range map[string]func(*fake.Member){
		"the write alone":  func(m *fake.Member) { m.SetHook(on(put, holdFor(6*time.Second))) },
		"the whole member": func(m *fake.Member) { m.SetDelay(1500 * time.Millisecond) },
		"stalled storage": func(m *fake.Member) {
			m.SetFaults(fake.StorageStalled)
			time.AfterFunc(20*time.Second, func() { m.SetFaults(fake.None) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.connect()
				slowDown(r.leader)
				_, err := r.cli.Put(r.Context(), "k", "v")
				r.must(err)
				r.expect(r.leader.Calls(put) == 1 && r.cluster.Calls(put) == 1, "sent %d times", r.cluster.Calls(put))
			})
		})
	}
}

func TestAWriteOnARemovedEndpointDoesNotHangForEver(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect()
		r.leader.SetFaults(fake.Blackholed)
		time.AfterFunc(time.Second, func() { r.cli.SetEndpoints(r.follower.Endpoint, r.other.Endpoint) })
		ctx := r.within(time.Hour)
		_, err := r.cli.Put(ctx, "k", "v")
		r.expect(ctx.Err() == nil && retry.OutcomeOf(err) == retry.Unknown, "got %v", err)
	})
}

func TestAWriteWhoseReplyIsTooLargeIsNotCalledUnapplied(t *testing.T) {
	simulate(t, func(r *rig) {
		r.cfg.MaxCallSendMsgSize = 100
		r.connect()
		_, err := r.cli.Put(r.Context(), "k", string(make([]byte, 200)))
		r.expect(retry.OutcomeOf(err) == retry.NotApplied, "too large a request: %v", err)

		r.leader.SetHook(on(put, failWith(status.Error(codes.ResourceExhausted, "grpc: trying to send message larger than max (2147483700 vs. 2147483647)"))))
		_, err = r.cli.Put(r.Context(), "k", "v")
		r.expect(retry.OutcomeOf(err) == retry.Unknown, "too large a reply: %v", err)
	})
}

func TestAStuckWriteLeavesRoutesWithNoShapeAlone(t *testing.T) {
	simulateWith(t, withLessors(), func(r *rig) {
		r.connect()
		r.leader.SetHook(on(put, holdFor(time.Minute)))
		_, err := r.cli.Put(r.within(2*time.Second), "k", "v")
		r.expect(err != nil, "the write was not held")
		r.must(client.WaitReady(r.within(time.Second), r.cli))
		r.expect(r.renew(r.openRenewals()) == r.leader.ID, "renewals left the leader")
	})
}
