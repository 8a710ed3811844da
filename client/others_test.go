package client_test

import (
	"context"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/keepalive"
	"github.com/outrigger/outrigger/resolver"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/fake"
)

func (r *rig) watchByStub(conn *grpc.ClientConn) pb.Watch_WatchClient {
	r.Helper()
	// Not the test's context, whose end would hide a stream that outlives its connection.
	watch, _ := r.openWatchOn(context.Background(), conn)
	return watch
}

func (r *rig) readByStub(conn *grpc.ClientConn, n int) (failed int) {
	for range n {
		if _, err := pb.NewKVClient(conn).Range(r.within(time.Second), &pb.RangeRequest{Key: []byte("k")}); err != nil {
			failed++
		}
		time.Sleep(20 * time.Millisecond)
	}
	return failed
}

func TestClosingADialedConnectionFreesEverything(t *testing.T) {
	simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) {
		r.cfg.AutoSyncInterval = time.Second
		conn, err := client.Dial(r.cfg, client.WithPolicy(balancer.Pinned()))
		r.must(err)
		watch := r.watchByStub(conn)
		r.expect(r.readByStub(conn, 150) == 0, "reads failed")
		r.expect(r.cluster.Calls(pb.Cluster_MemberList_FullMethodName) > 0, "auto-sync never ran")
		r.must(conn.Close())
		_, err = watch.Recv()
		r.expect(status.Code(err) == codes.Canceled, "the watch gave %v", err)
		time.Sleep(time.Second)
		for _, m := range r.cluster.Members {
			r.expect(m.OpenConns() == 0, "%s is still connected", m.Name)
		}
	})
}

func TestStreamsOnFinishMayCloseTheConnection(t *testing.T) {
	simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) {
		conn, err := client.Dial(r.cfg)
		r.must(err)
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		closed := make(chan error)
		_, err = pb.NewWatchClient(conn).Watch(ctx, grpc.OnFinish(func(error) { closed <- conn.Close() }))
		r.must(err)
		cancel()
		r.must(<-closed)
	})
}

func TestDialKeepsTheChecksAndLimitsOfNew(t *testing.T) {
	simulate(t, func(r *rig) {
		r.cfg.MaxCallSendMsgSize = 100
		conn, err := client.Dial(r.cfg)
		r.must(err)
		defer func() { r.must(conn.Close()) }()
		_, err = pb.NewKVClient(conn).Put(r.Context(), &pb.PutRequest{Key: make([]byte, 200)})
		r.expect(status.Code(err) == codes.ResourceExhausted, "too large a request gave %v", err)

		_, err = client.Dial(clientv3.Config{Endpoints: []string{"127.0.0.1"}})
		r.expect(err != nil && strings.Contains(err.Error(), "missing port"), "an endpoint without a port gave %v", err)
	})
}

// plainConn uses Outrigger's resolver and the named balancer on a connection of gRPC's own.
func (r *rig) plainConn(policy string, opts ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient(resolver.Scheme+":///"+strings.Join(r.cfg.Endpoints, ","), append(opts,
		grpc.WithContextDialer(r.cluster.Dial), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig":[{"`+policy+`":{}}]}`))...)
	r.must(err)
	r.Cleanup(func() { r.must(conn.Close()) })
	return conn
}

func interceptors() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(retry.UnaryClientInterceptor(retry.Config{})),
		grpc.WithChainStreamInterceptor(keepalive.StreamClientInterceptor(retry.Config{})),
	}
}

func TestTheResolverAlone(t *testing.T) {
	simulate(t, func(r *rig) {
		r.expect(r.readByStub(r.plainConn("round_robin"), 31) == 0, "reads failed")
		for _, m := range r.cluster.Members {
			r.expect(m.Calls(get) >= 10, "%s served %d of 31 reads", m.Name, m.Calls(get))
		}
	})
}

func TestTheBalancerAlone(t *testing.T) {
	simulate(t, func(r *rig) {
		conn := r.plainConn(balancer.Name)
		r.expect(r.readByStub(conn, 30) == 0, "reads failed")
		for range 6 {
			_, err := pb.NewKVClient(conn).Put(r.Context(), &pb.PutRequest{Key: []byte("k")})
			r.must(err)
		}
		r.expect(r.leader.Calls(put) == 6, "the leader had %d of 6 writes", r.leader.Calls(put))
		r.follower.SetFaults(fake.Blackholed)
		failed := r.readByStub(conn, 300)
		r.expect(failed <= 2, "%d reads failed on a frozen member", failed)
	})
}

func TestTheBalancerWithTheInterceptors(t *testing.T) {
	simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) {
		shared := interceptors()
		for range 2 {
			conn := r.plainConn(balancer.Name, shared...)
			watch := r.watchByStub(conn)
			time.Sleep(time.Second)
			for _, m := range r.cluster.Members {
				r.strike(m, fake.Blackholed)
				r.expect(r.readByStub(conn, 100) == 0, "reads failed with %s frozen", m.Name)
				written, err := pb.NewKVClient(conn).Put(r.within(time.Second), &pb.PutRequest{Key: []byte("k")})
				r.must(err)
				got, err := watch.Recv()
				r.must(err)
				r.expect(len(got.Events) == 1 && got.Events[0].Kv.ModRevision == written.Header.Revision, "the watch gave %v", got)
				m.SetFaults(fake.None)
				time.Sleep(10 * time.Second)
			}
			before := r.cluster.Calls(put)
			r.cluster.SetHook(on(put, func(_ context.Context, c fake.Call) (any, error) {
				defer c.Member.DropConns()
				return c.Serve()
			}))
			_, err := pb.NewKVClient(conn).Put(r.within(time.Second), &pb.PutRequest{Key: []byte("k")})
			r.expect(retry.OutcomeOf(err) == retry.Unknown && r.cluster.Calls(put) == before+1, "a lost reply gave %v", err)
			r.cluster.SetHook(nil)
		}
	})
}

func TestTheInterceptorsNameTheMissingBalancer(t *testing.T) {
	simulate(t, func(r *rig) {
		conn := r.plainConn("round_robin", interceptors()...)
		_, unary := pb.NewKVClient(conn).Put(r.within(time.Second), &pb.PutRequest{Key: []byte("k")})
		_, stream := pb.NewWatchClient(conn).Watch(r.within(time.Second))
		for _, err := range []error{unary, stream} {
			r.expect(status.Code(err) == codes.FailedPrecondition, "got %v", err)
		}
	})
}
