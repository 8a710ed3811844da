package client_test

import (
	"context"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/tests/fake"
)

func TestReadsAvoidASickMemberUntilItHeals(t *testing.T) {
	for name, fault := range map[string]fake.Fault{
		"frozen": fake.Blackholed, "down": fake.Down, "isolated": fake.Isolated, "apply stalled": fake.ApplyStalled,
		"defragmenting": fake.StorageStalled, "defragmenting and saying so": fake.StorageStalled | fake.NotServing,
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.cfg.DialKeepAliveTime = time.Second
				r.connect()
				r.follower.SetFaults(fault)
				slowest := r.read(2 * time.Second)
				r.expect(slowest <= 150*time.Millisecond, "the slowest Get took %v", slowest)
				r.expect(r.state(r.follower).Out(), "after 2 s it is %v", r.state(r.follower))
				slowest = r.read(8 * time.Second)
				r.expect(slowest == 0, "with the member out, a Get took %v", slowest)

				r.follower.SetFaults(fake.None)
				time.Sleep(100 * time.Millisecond)
				before := r.follower.Calls(get)
				r.read(1900 * time.Millisecond)
				r.expect(r.follower.Calls(get) > before, "2 s after healing it is %v", r.state(r.follower))
			})
		})
	}
}

func TestAMemberThatIsSlowOnAndOffDoesNotFlap(t *testing.T) {
	simulate(t, func(r *rig) {
		logs := r.observeLogs()
		r.connect()
		for range 8 {
			r.follower.SetDelay(2 * time.Second)
			slowest := r.read(3 * time.Second)
			r.follower.SetDelay(0)
			slowest = max(slowest, r.read(3*time.Second))
			r.expect(slowest <= 150*time.Millisecond, "the slowest Get took %v", slowest)
		}
		returns := logs.FilterMessage("etcd member is back").Len()
		r.expect(returns <= 1, "it came back %d times", returns)
	})
}

func TestSerializableReadsNeedNoQuorum(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect()
		r.cluster.SetFaults(fake.Isolated)
		_, err := r.cli.Get(r.within(6*time.Second), "k")
		r.expect(err == context.DeadlineExceeded, "a linearizable read gave %v", err)
		slowest := r.read(time.Second, clientv3.WithSerializable())
		r.expect(slowest == 0, "a serializable read took %v", slowest)
	})
}

func TestAReadOnlyTxnSurvivesTheLeadersDeath(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect()
		r.leader.SetDelay(time.Second)
		time.AfterFunc(time.Millisecond, func() { r.leader.SetFaults(fake.Down) })
		time.AfterFunc(time.Second, func() { r.cluster.Elect(r.follower) })
		r.concurrently(3, func() error {
			_, err := r.cli.Txn(r.within(1500 * time.Millisecond)).Then(clientv3.OpGet("k")).Commit()
			return err
		})
		r.expect(r.leader.Calls(pb.KV_Txn_FullMethodName) == 1, "no Txn was in flight on the leader")
	})
}

func TestOneFailureDoesNotExhaustTheRetryBudget(t *testing.T) {
	for name, fault := range map[string]fake.Fault{"down": fake.Down, "frozen": fake.Blackholed} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.connect()
				r.follower.SetDelay(10 * time.Millisecond)
				time.AfterFunc(5*time.Millisecond, func() { r.follower.SetFaults(fault) })
				r.concurrently(200, func() error {
					_, err := r.cli.Get(r.within(500*time.Millisecond), "k")
					return err
				})
				r.expect(r.follower.Calls(get) > 60, "only %d calls were in flight on it", r.follower.Calls(get))
			})
		})
	}
}

func TestAHedgeFillsTheCallersOptions(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect()
		r.cluster.SetHook(on(get, func(ctx context.Context, c fake.Call) (any, error) {
			name := metadata.Pairs("member", c.Member.Endpoint)
			r.expect(grpc.SendHeader(ctx, name) == nil && grpc.SetTrailer(ctx, name) == nil, "cannot set metadata")
			return c.Serve()
		}))
		r.follower.SetFaults(fake.ApplyStalled)
		for range 3 {
			var header, trailer metadata.MD
			var p peer.Peer
			resp, err := pb.NewKVClient(r.cli.ActiveConnection()).Range(r.within(time.Second), &pb.RangeRequest{Key: []byte("k")},
				grpc.Header(&header), grpc.Trailer(&trailer), grpc.Peer(&p))
			r.must(err)
			want := r.cluster.Members[resp.Header.MemberId-r.leader.ID].Endpoint
			r.expect(header["member"][0] == want && trailer["member"][0] == want && p.Addr.String() == want,
				"%s answered, with header %v, trailer %v and peer %v", want, header, trailer, p.Addr)
		}
		r.expect(r.cluster.Calls(get) == 4, "%d attempts, want three and a hedge", r.cluster.Calls(get))
	})
}

func TestALearnerGetsNoCallUntilPromoted(t *testing.T) {
	simulate(t, func(r *rig) {
		r.other.SetFaults(fake.Learner)
		r.connect()
		r.read(time.Second)
		r.expect(r.other.Calls(get) == 0 && r.state(r.other) == health.Learner, "it is %v", r.state(r.other))
		r.other.SetFaults(fake.None)
		r.read(6 * time.Second)
		r.expect(r.other.Calls(get) > 0, "once promoted it is %v", r.state(r.other))
	})
}

// concurrently makes n calls at once, none of which may fail.
func (r *rig) concurrently(n int, call func() error) {
	var calls sync.WaitGroup
	for range n {
		calls.Go(func() {
			err := call()
			r.expect(err == nil, "a call failed: %v", err)
		})
	}
	calls.Wait()
}
