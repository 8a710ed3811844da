package client_test

import (
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/tests/fake"
)

// lessor renews one lease at a time, and takes a millisecond for each unless it leads.
// Lease 0 has a TTL of 3 s, and the others of 15 s.
type lessor struct {
	pb.UnimplementedLeaseServer
	member *fake.Member
}

func (s lessor) LeaseKeepAlive(stream pb.Lease_LeaseKeepAliveServer) error {
	for {
		req, err := stream.Recv()
		if err == nil {
			err = s.member.AwaitQuorum(stream.Context())
		}
		if err != nil {
			return err
		}
		if s.member.Leader() != s.member.ID {
			time.Sleep(time.Millisecond)
		}
		if err := stream.Send(&pb.LeaseKeepAliveResponse{Header: s.member.Header(1), ID: req.GetID(), TTL: min(3+12*req.GetID(), 15)}); err != nil {
			return err
		}
	}
}

func withLessors() fake.Config {
	return fake.Config{Register: func(m *fake.Member, s *grpc.Server) { pb.RegisterLeaseServer(s, lessor{member: m}) }}
}

func (r *rig) openRenewals() pb.Lease_LeaseKeepAliveClient {
	stream, err := pb.NewLeaseClient(r.cli.ActiveConnection()).LeaseKeepAlive(r.within(10 * time.Minute))
	r.must(err)
	return stream
}

func (r *rig) renew(stream pb.Lease_LeaseKeepAliveClient) (member uint64) {
	r.must(stream.Send(&pb.LeaseKeepAliveRequest{}))
	resp, err := stream.Recv()
	r.must(err)
	return resp.GetHeader().GetMemberId()
}

func TestRenewalsFollowTheLeader(t *testing.T) {
	for name, policy := range map[string]balancer.Policy{"default": balancer.Default(), "round robin": balancer.RoundRobin()} {
		t.Run(name, func(t *testing.T) {
			simulateWith(t, withLessors(), func(r *rig) {
				r.connect(client.WithPolicy(policy))
				stream := r.openRenewals()
				for _, leader := range []*fake.Member{r.leader, r.other, r.follower} {
					r.cluster.Elect(leader)
					r.renew(stream)
					time.Sleep(time.Second)
					r.expect(r.renew(stream) == leader.ID, "the renewals are not on %s", leader.Name)
				}
			})
		})
	}
}

func TestRenewalsDoNotKeepReturningToALeaderThatFailsThem(t *testing.T) {
	for name, handler := range map[string]grpc.StreamHandler{
		"silently":      mute,
		"with an error": func(any, grpc.ServerStream) error { return status.Error(codes.Unavailable, "broken") },
	} {
		t.Run(name, func(t *testing.T) {
			cfg := withLessors()
			serve := cfg.Register
			cfg.ServerOptions = []grpc.ServerOption{grpc.UnknownServiceHandler(handler)}
			cfg.Register = func(m *fake.Member, s *grpc.Server) {
				if m.Name != "a" {
					serve(m, s)
				}
			}
			simulateWith(t, cfg, func(r *rig) {
				r.connect()
				stream := r.openRenewals()
				for range 60 {
					r.renew(stream)
					time.Sleep(time.Second)
				}
				tries := r.leader.Calls(pb.Lease_LeaseKeepAlive_FullMethodName)
				r.expect(tries > 1 && tries < 9, "the leader was tried %d times in a minute", tries)
			})
		})
	}
}

func TestRepeatedRenewalsDoNotQueueAheadOfAnUrgentOne(t *testing.T) {
	const leases, repeats = 4000, 5
	simulateWith(t, withLessors(), func(r *rig) {
		r.cfg.Endpoints = []string{r.follower.Endpoint}
		r.connect()
		stream := r.openRenewals()
		var urgent, last time.Duration
		ask := func(from, to int64, times int) {
			start := time.Now()
			var reading sync.WaitGroup
			reading.Go(func() {
				for range int(to-from)*times + 1 {
					resp, err := stream.Recv()
					r.must(err)
					if last = time.Since(start); resp.GetID() == 0 {
						urgent = last
					}
				}
			})
			for range times {
				for id := from; id < to; id++ {
					r.must(stream.Send(&pb.LeaseKeepAliveRequest{ID: id}))
				}
			}
			r.must(stream.Send(&pb.LeaseKeepAliveRequest{ID: 0}))
			reading.Wait()
		}
		ask(1, leases, 1)
		ask(1, leases, repeats)
		r.expect(urgent < 500*time.Millisecond, "the lease with the shortest TTL waited %v", urgent)
		r.expect(last < leases*1200*time.Microsecond, "%d leases took %v, at 1 ms each", leases, last)
	})
}
