package tests

import (
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/stats"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
)

// apiserver counts what kube-apiserver's dial options get to see.
type apiserver struct{ txns, streams, txnsSent, dials atomic.Int64 }

func (a *apiserver) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	if info.FullMethodName == pb.KV_Txn_FullMethodName {
		a.txnsSent.Add(1)
	}
	return ctx
}
func (*apiserver) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*apiserver) HandleRPC(context.Context, stats.RPCStats)                         {}
func (*apiserver) HandleConn(context.Context, stats.ConnStats)                       {}

func (a *apiserver) configure(cfg clientv3.Config) clientv3.Config {
	cfg.Logger, cfg.DialTimeout = zap.NewNop(), 20*time.Second
	cfg.DialKeepAliveTime, cfg.DialKeepAliveTimeout = 30*time.Second, 10*time.Second
	cfg.DialOptions = []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if method == pb.KV_Txn_FullMethodName {
				a.txns.Add(1)
			}
			return invoke(ctx, method, req, reply, cc, opts...)
		}),
		grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			a.streams.Add(1)
			return open(ctx, desc, cc, method, opts...)
		}),
		grpc.WithStatsHandler(a),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			a.dials.Add(1)
			return new(net.Dialer).DialContext(ctx, "tcp", address)
		}),
	}
	return must(client.Configure(cfg))
}

func startKubernetesClient(ctx context.Context, cfg clientv3.Config) (*kubernetes.Client, error) {
	cli, err := kubernetes.New(cfg)
	if err != nil {
		return nil, err
	}
	conn := cli.ActiveConnection()
	conn.Connect()
	for state := conn.GetState(); state != connectivity.Ready && conn.WaitForStateChange(ctx, state); {
		state = conn.GetState()
	}
	return cli, ctx.Err()
}

func TestKubernetesClientRidesThroughAFault(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{TLS: true})
	var seen apiserver
	cli := must(startKubernetesClient(bounded(t), seen.configure(configFor(c))))
	defer func() { _ = cli.Close() }()
	events := cli.Watch(clientv3.WithRequireLeader(bounded(t)), "/pods/", clientv3.WithPrefix(), clientv3.WithCreatedNotify())
	<-events
	var revision int64
	update := func() {
		for range 5 {
			assert.Equal(t, revision, must(cli.Kubernetes.Get(bounded(t), "/pods/a", kubernetes.GetOptions{})).KV.GetModRevision())
			put := must(cli.Kubernetes.OptimisticPut(bounded(t), "/pods/a", []byte("v"), revision, kubernetes.PutOptions{}))
			require.True(t, put.Succeeded)
			revision = put.Revision
			got := (<-events).Events
			require.Len(t, got, 1)
			assert.Equal(t, revision, got[0].Kv.ModRevision)
		}
	}
	update()
	require.NoError(t, must(c.Leader(t.Context())).Freeze())
	update()
	assert.EqualValues(t, 10, seen.txns.Load())
	assert.GreaterOrEqual(t, seen.txnsSent.Load(), int64(10))
	assert.EqualValues(t, 1, seen.streams.Load())
	assert.GreaterOrEqual(t, seen.dials.Load(), int64(3))

	must(cli.Compact(bounded(t), revision))
	_, err := cli.Kubernetes.List(bounded(t), "/pods/", kubernetes.ListOptions{Revision: revision - 1})
	assert.True(t, err == rpctypes.ErrCompacted, "got %v", err)
	_, err = cli.Kubernetes.List(bounded(t), "/pods/", kubernetes.ListOptions{Revision: revision + 100})
	assert.True(t, err == rpctypes.ErrFutureRev, "got %v", err)
	_, err = cli.Kubernetes.OptimisticPut(bounded(t), "/pods/b", nil, 0, kubernetes.PutOptions{LeaseID: 7})
	assert.True(t, err == rpctypes.ErrLeaseNotFound, "got %v", err)
	canceled, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = cli.Kubernetes.OptimisticDelete(canceled, "/pods/a", revision, kubernetes.DeleteOptions{})
	assert.True(t, err == context.Canceled, "got %v", err)
}

func TestOneConfigServesManyClients(t *testing.T) {
	t.Parallel()
	c, user := startWithAuth(t, etcdtest.Config{JWT: time.Hour})
	cfg := new(apiserver).configure(user)
	clients, errs := make([]*kubernetes.Client, 6), make([]error, 6)
	var starts sync.WaitGroup
	for i := range clients {
		starts.Go(func() { clients[i], errs[i] = startKubernetesClient(bounded(t), cfg) })
	}
	starts.Wait()
	for i, cli := range clients {
		require.NoError(t, errs[i])
		defer func() { _ = cli.Close() }()
	}
	changeAuth(t, c, "other")
	require.NoError(t, must(c.Follower(t.Context())).Freeze())
	// Each must log in again by itself, after those before it have closed.
	for i, cli := range clients {
		key := fmt.Sprint("app/", i)
		for range c.Members() {
			assert.Nil(t, must(cli.Kubernetes.Get(bounded(t), key, kubernetes.GetOptions{})).KV)
		}
		assert.True(t, must(cli.Kubernetes.OptimisticPut(bounded(t), key, nil, 0, kubernetes.PutOptions{})).Succeeded)
		_, err := cli.Kubernetes.Get(bounded(t), "secret", kubernetes.GetOptions{})
		assert.True(t, err == rpctypes.ErrPermissionDenied, "got %v", err)
		eventually(t, "it has a quorum", func() bool { return client.Health(cli.Client).Quorum == health.Proven })
		require.NoError(t, cli.Close())
	}
}
