package heavy

import (
	"errors"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/internal/proxy"
)

func TestDialServesLockAndElectionStubsThroughAFault(t *testing.T) {
	t.Parallel()
	c := etcdtest.New(t, etcdtest.Config{})
	require.NoError(t, errors.Join(c.AddUser(t.Context(), "app", "secret", "app/"), c.EnableAuth(t.Context())))
	conn := must(client.Dial(clientv3.Config{Endpoints: c.Endpoints(), Username: "app", Password: "secret", Logger: zap.NewNop()}))
	useStubsThroughAFault(t, c, conn)
}

func TestProxyServesLockAndElectionStubsThroughAFault(t *testing.T) {
	t.Parallel()
	c := etcdtest.New(t, etcdtest.Config{})
	upstream := must(client.New(clientv3.Config{Endpoints: c.Endpoints(), Logger: zap.NewNop()}))
	t.Cleanup(func() { _ = upstream.Close() })
	p := must(proxy.New(upstream, proxy.Config{MaxRequestBytes: 1 << 20, MaxStreams: 100}))
	useStubsThroughAFault(t, c, serve(t, p.Server))
}

func TestProxyHasEveryMethodOfTheStubs(t *testing.T) {
	t.Parallel()
	generated := grpc.NewServer()
	for _, service := range []*grpc.ServiceDesc{
		&pb.KV_ServiceDesc, &pb.Watch_ServiceDesc, &pb.Lease_ServiceDesc, &pb.Cluster_ServiceDesc, &pb.Maintenance_ServiceDesc,
		&pb.Auth_ServiceDesc, &v3lockpb.Lock_ServiceDesc, &v3electionpb.Election_ServiceDesc, &healthpb.Health_ServiceDesc,
	} {
		generated.RegisterService(service, nil)
	}
	forwarded := must(proxy.New(nil, proxy.Config{})).GetServiceInfo()
	for name, service := range generated.GetServiceInfo() {
		assert.ElementsMatch(t, service.Methods, forwarded[name].Methods, name)
	}
}

// serve runs the server on loopback until the test ends, and connects to it.
func serve(t *testing.T, server *grpc.Server) *grpc.ClientConn {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	conn := must(grpc.NewClient("passthrough:///"+listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	t.Cleanup(func() {
		_ = conn.Close() // the test may have closed it
		server.Stop()
		assert.NoError(t, <-served)
	})
	return conn
}

// useStubsThroughAFault calls every method of both services, and closes conn.
func useStubsThroughAFault(t *testing.T, c *etcdtest.Cluster, conn *grpc.ClientConn) {
	defer conn.Close()
	ctx := bounded(t)
	kv, locks, elections := pb.NewKVClient(conn), v3lockpb.NewLockClient(conn), v3electionpb.NewElectionClient(conn)
	grant := func() int64 { return must(pb.NewLeaseClient(conn).LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: 60})).ID }
	lock, election := []byte("app/lock"), []byte("app/election")
	first, second := grant(), grant()
	held := must(locks.Lock(ctx, &v3lockpb.LockRequest{Name: lock, Lease: first}))
	leader := must(elections.Campaign(ctx, &v3electionpb.CampaignRequest{Name: election, Lease: first, Value: []byte("one")})).Leader
	assert.Positive(t, held.Header.GetRevision())

	require.NoError(t, must(c.Leader(ctx)).Freeze())
	for range c.Members() {
		assert.Equal(t, "one", string(must(elections.Leader(ctx, &v3electionpb.LeaderRequest{Name: election})).Kv.Value))
	}
	observed := must(elections.Observe(ctx, &v3electionpb.LeaderRequest{Name: election}))
	assert.Equal(t, "one", string(must(observed.Recv()).Kv.Value))
	must(elections.Proclaim(ctx, &v3electionpb.ProclaimRequest{Leader: leader, Value: []byte("two")}))
	assert.Equal(t, "two", string(must(observed.Recv()).Kv.Value))
	must(elections.Resign(ctx, &v3electionpb.ResignRequest{Leader: leader}))

	acquired := make(chan error, 1)
	go func() {
		_, err := locks.Lock(ctx, &v3lockpb.LockRequest{Name: lock, Lease: second})
		acquired <- err
	}()
	require.Eventually(t, func() bool {
		queue, _ := kv.Range(ctx, &pb.RangeRequest{Key: lock, RangeEnd: []byte("app/locl")})
		return queue.GetCount() == 2
	}, patience, 5*time.Millisecond, "the second waits")
	require.Empty(t, acquired)
	must(locks.Unlock(ctx, &v3lockpb.UnlockRequest{Key: held.Key}))
	require.NoError(t, <-acquired)

	require.NoError(t, conn.Close())
	_, err := observed.Recv()
	require.Error(t, err)
	assert.NoError(t, ctx.Err(), "the stream outlived its connection")
}
