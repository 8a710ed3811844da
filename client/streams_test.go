package client_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/tests/fake"
)

// openWatch watches "k" with the generated stub. clientv3's Watcher waits on a
// channel from outside the bubble, which would stop the clock.
func (r *rig) openWatch(ctx context.Context) (pb.Watch_WatchClient, *fake.Member) {
	r.Helper()
	return r.openWatchOn(ctx, r.cli.ActiveConnection())
}

func (r *rig) openWatchOn(ctx context.Context, conn *grpc.ClientConn) (pb.Watch_WatchClient, *fake.Member) {
	r.Helper()
	stream, err := pb.NewWatchClient(conn).Watch(ctx)
	r.must(err)
	r.must(stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("k")}}}))
	created, err := stream.Recv()
	r.must(err)
	return stream, r.cluster.Members[created.GetHeader().GetMemberId()-r.leader.ID]
}

// watch returns the replies of a new watch, and the member that carries it.
func (r *rig) watch(ctx context.Context) (<-chan *pb.WatchResponse, *fake.Member) {
	r.Helper()
	stream, carrier := r.openWatch(ctx)
	replies := make(chan *pb.WatchResponse, 100)
	go func() {
		defer close(replies)
		for resp, err := stream.Recv(); err == nil; resp, err = stream.Recv() {
			replies <- resp
		}
	}()
	return replies, carrier
}

// expectPut writes "k", and requires that this is the next event of every watch, within a second.
func (r *rig) expectPut(watches ...<-chan *pb.WatchResponse) {
	r.Helper()
	resp, err := r.cli.Put(r.within(5*time.Second), "k", "v")
	r.must(err)
	late := time.After(time.Second)
	for _, watch := range watches {
		select {
		case got := <-watch:
			r.expect(len(got.GetEvents()) == 1 && got.Events[0].Kv.ModRevision == resp.Header.GetRevision(), "got %v", got)
		case <-late:
			r.Fatal("a watch is over a second behind")
		}
	}
}

func TestWatchLeavesAMemberThatStopsApplying(t *testing.T) {
	simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) {
		r.connect()
		watch, home := r.watch(clientv3.WithRequireLeader(r.Context()))
		if home == r.leader {
			r.cluster.Elect(r.follower)
			time.Sleep(2 * time.Second)
		}
		r.expectPut(watch)
		home.SetFaults(fake.ApplyStalled)
		for range 3 {
			r.expectPut(watch)
		}
	})
}

func TestWatcherIsToldWithinFiveSecondsThatTheClusterIsGone(t *testing.T) {
	simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) {
		lost := make(chan struct{}, 1)
		r.connect(client.WithHooks(client.Hooks{StateChanged: func(s health.Snapshot) {
			if s.Quorum == health.Lost && len(lost) == 0 {
				lost <- struct{}{}
			}
		}}))
		watch, _ := r.watch(r.Context())
		r.cluster.SetFaults(fake.Blackholed)
		time.Sleep(5 * time.Second)
		r.expect(len(lost) == 1, "no word of the loss: %v", client.Health(r.cli))
		r.cluster.SetFaults(fake.None)
		time.Sleep(3 * time.Second)
		r.expectPut(watch)
	})
}

func TestStreamsSpreadOutAfterARollingRestart(t *testing.T) {
	simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) {
		const clients = 30
		var watches []<-chan *pb.WatchResponse
		for range clients {
			r.open()
			watch, _ := r.watch(r.Context())
			watches = append(watches, watch)
		}
		for i, m := range r.cluster.Members {
			r.cluster.Elect(r.cluster.Members[(i+1)%3])
			m.SetFaults(fake.Down)
			time.Sleep(time.Second)
			r.expectPut(watches...)
			m.SetFaults(fake.None)
			time.Sleep(3 * time.Second)
		}
		r.expect(r.other.Watches() == 0, "%d streams rushed to the member that came back last", r.other.Watches())
		for range 11 {
			time.Sleep(5 * time.Second)
			r.expectPut(watches...)
		}
		for _, m := range r.cluster.Members {
			r.expect(m.Watches() > 0 && m.Watches() <= clients/2, "%s has %d of %d streams", m.Name, m.Watches(), clients)
		}
	})
}

// mute takes streams and answers nothing.
func mute(_ any, stream grpc.ServerStream) error {
	<-stream.Context().Done()
	return stream.Context().Err()
}

// The bubble itself fails the test if a goroutine is left.
func TestCloseEndsOpenStreams(t *testing.T) {
	cfg := fake.Config{Register: fake.RegisterWatch, ServerOptions: []grpc.ServerOption{grpc.UnknownServiceHandler(mute)}}
	for name, fault := range map[string]fake.Fault{"healthy": fake.None, "blackholed": fake.Blackholed, "down": fake.Down} {
		t.Run(name, func(t *testing.T) {
			simulateWith(t, cfg, func(r *rig) {
				r.connect(client.WithHooks(client.Hooks{StateChanged: func(health.Snapshot) {}}))
				watch, _ := r.watch(r.Context())
				renewals, err := r.cli.KeepAlive(r.Context(), 1)
				r.must(err)
				// Nobody reads or cancels this one.
				r.openWatch(context.WithoutCancel(r.Context()))
				for range 30 {
					r.expectPut(watch)
					synctest.Wait()
				}
				r.cluster.SetFaults(fault)
				time.Sleep(2 * time.Second)

				start := time.Now()
				_ = r.cli.Close()
				for range watch {
				}
				for range renewals {
				}
				r.expect(time.Since(start) == 0, "closing took %v", time.Since(start))
			})
		})
	}
}
