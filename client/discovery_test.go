package client_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/tests/fake"
	"github.com/outrigger/outrigger/tests/fakedns"
)

// advertise makes the member list hold the given endpoints.
func (r *rig) advertise(endpoints ...string) {
	r.cluster.SetHook(on(pb.Cluster_MemberList_FullMethodName, func(_ context.Context, c fake.Call) (any, error) {
		list := &pb.MemberListResponse{Header: c.Member.Header(1)}
		for _, e := range endpoints {
			list.Members = append(list.Members, &pb.Member{Name: e, ClientURLs: []string{"http://" + e}})
		}
		return list, nil
	}))
}

func TestSeedsOutliveARollingRestartWhenAdvertisedURLsAreUnreachable(t *testing.T) {
	simulate(t, func(r *rig) {
		r.advertise("x:1", "y:1", "z:1")
		r.cfg.AutoSyncInterval = time.Second
		r.connect()
		for i, m := range r.cluster.Members {
			r.cluster.Elect(r.cluster.Members[(i+1)%3])
			m.SetFaults(fake.Down)
			slowest := r.read(3 * time.Second)
			r.expect(slowest < 100*time.Millisecond, "a read took %v", slowest)
			m.SetFaults(fake.None)
			r.read(3 * time.Second)
			r.expect(r.state(m) == health.Healthy, "%s is not back", m.Name)
		}
	})
}

func TestSeedsAreTheWayBack(t *testing.T) {
	simulate(t, func(r *rig) {
		r.advertise(r.follower.Endpoint, r.other.Endpoint)
		r.cfg.Endpoints, r.cfg.AutoSyncInterval = []string{r.leader.Endpoint}, time.Second
		r.connect()
		r.read(2 * time.Second)
		r.cluster.Elect(r.follower)
		r.leader.SetFaults(fake.Down)
		r.read(3 * time.Second)
		r.expect(len(client.Health(r.cli).Members) == 2, "the removed member is kept: %v", client.Health(r.cli))

		r.leader.SetFaults(fake.None)
		r.cluster.Elect(r.leader)
		r.follower.SetFaults(fake.Down)
		r.other.SetFaults(fake.Down)
		slowest := r.read(time.Second)
		r.expect(slowest < time.Second, "the way back took %v", slowest)
	})
}

func TestWithoutAutoSyncOnlyGivenEndpointsAreDialed(t *testing.T) {
	simulate(t, func(r *rig) {
		r.advertise(r.cfg.Endpoints...)
		r.cfg.Endpoints = r.cfg.Endpoints[:1]
		r.connect()
		_, err := r.cli.MemberList(r.within(time.Second))
		r.must(err)
		r.leader.SetFaults(fake.Down)
		time.Sleep(time.Minute)
		r.expect(len(r.follower.Dials())+len(r.other.Dials()) == 0, "dialed an endpoint that was not given")
	})
}

func TestAnAnswerForAnotherClusterIsDiscarded(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect()
		r.other.SetClusterID(0xbad) // on a live connection, as behind a proxy
		for range 20 {
			resp, err := r.cli.Get(r.within(time.Second), "k")
			r.must(err)
			r.expect(resp.Header.ClusterId == fake.ClusterID, "an answer for cluster %x got through", resp.Header.ClusterId)
		}
		r.expect(r.other.Calls(get) == 1 && r.state(r.other) == health.Foreign, "%d calls: %v", r.other.Calls(get), client.Health(r.cli))
	})
}

func TestAStreamedAnswerForAnotherClusterIsDiscarded(t *testing.T) {
	desc := grpc.StreamDesc{StreamName: "Observe", ServerStreams: true}
	register := func(m *fake.Member, server *grpc.Server) {
		served := desc
		served.Handler = func(_ any, stream grpc.ServerStream) error {
			return stream.SendMsg(&pb.RangeResponse{Header: m.Header(1)})
		}
		server.RegisterService(&grpc.ServiceDesc{ServiceName: "test.Test", Streams: []grpc.StreamDesc{served}}, nil)
	}
	simulateWith(t, fake.Config{Register: register}, func(r *rig) {
		r.connect()
		r.other.SetClusterID(0xbad)
		for range 6 {
			stream, err := r.cli.ActiveConnection().NewStream(r.within(time.Second), &desc, "/test.Test/Observe")
			r.must(err)
			r.must(stream.SendMsg(&pb.RangeRequest{}))
			var resp pb.RangeResponse
			r.must(stream.RecvMsg(&resp))
			r.expect(resp.Header.ClusterId == fake.ClusterID, "an answer for cluster %x got through", resp.Header.ClusterId)
		}
	})
}

func TestTheClusterIDIsLearnedFromACallWhenProbesAreDenied(t *testing.T) {
	simulate(t, func(r *rig) {
		r.cluster.SetHook(func(_ context.Context, c fake.Call) (any, error) {
			if c.Method == get {
				return c.Serve()
			}
			return nil, rpctypes.ErrGRPCPermissionDenied
		})
		r.connect()
		r.other.SetFaults(fake.Down)
		r.follower.SetFaults(fake.Blackholed)
		r.read(time.Second)
		r.expect(client.Health(r.cli).ClusterID == fake.ClusterID && r.state(r.leader) == health.Healthy, "%v", client.Health(r.cli))
	})
}

func TestAPinnedClientSendsNothingToAnotherCluster(t *testing.T) {
	simulate(t, func(r *rig) {
		r.open(client.WithClusterID(fake.ClusterID + 1))
		_, readErr := r.cli.Get(r.within(10*time.Second), "k", clientv3.WithSerializable())
		_, writeErr := r.cli.Put(r.within(10*time.Second), "k", "v")
		r.expect(readErr != nil && writeErr != nil && r.cluster.Calls(get, put) == 0, "read: %v, write: %v", readErr, writeErr)
	})
}

func TestACustomDialerReceivesTheNameAsGiven(t *testing.T) {
	c, dns := fake.New(t, fake.Config{}), fakedns.Start(t)
	dns.SetHost("etcd.test", "127.0.0.2", "127.0.0.3")
	var dialed atomic.Value
	cfg := c.ClientConfig()
	cfg.Endpoints = []string{"http://etcd.test:2379"}
	cfg.DialOptions = []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		dialed.Store(address)
		return c.Dial(ctx, c.Members[0].Endpoint)
	})}
	r := &rig{T: t, cfg: cfg}
	r.open(client.WithDNS(dns.Resolver(), 0))
	r.must(client.WaitReady(r.within(30*time.Second), r.cli))
	r.expect(dialed.Load() == "etcd.test:2379", "dialed %v", dialed.Load())
}
