package tests

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/internal/cluster"
	"github.com/outrigger/outrigger/retry"
)

// loss loses the first attempt of a call made with its context.
type loss struct {
	// request keeps the attempt from being applied. Otherwise its reply is lost.
	request bool
	// method, if set, spares the attempts of other methods.
	method string
	// meanwhile runs before the client learns of the loss.
	meanwhile func()

	struck atomic.Bool
	// sent, reply and err are the lost attempt's.
	sent, reply proto.Message
	err         error
}

type lossKey struct{}

func (l *loss) in(t *testing.T) context.Context { return context.WithValue(bounded(t), lossKey{}, l) }

func loseAttempts(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	l, _ := ctx.Value(lossKey{}).(*loss)
	if l == nil || l.method != "" && l.method != method || l.struck.Swap(true) {
		return invoker(ctx, method, req, reply, cc, opts...)
	}
	l.sent = proto.Clone(req.(proto.Message))
	if l.request {
		// The client must see something leave, or it would know that nothing ran.
		l.err = invoker(ctx, pb.Maintenance_Status_FullMethodName, &pb.StatusRequest{}, &pb.StatusResponse{}, cc, opts...)
	} else {
		l.reply = reply.(proto.Message).ProtoReflect().New().Interface()
		l.err = invoker(ctx, method, req, l.reply, cc, opts...)
	}
	if l.meanwhile != nil {
		l.meanwhile()
	}
	return status.Error(codes.Unavailable, "the connection broke")
}

// earnRetry pays the retry budget for one loss, which no member's failure explains.
func earnRetry(t *testing.T, kv clientv3.KV) {
	for range 10 {
		must(kv.Get(bounded(t), "k", clientv3.WithSerializable()))
	}
}

func connectLossy(t *testing.T, cfg clientv3.Config, opts ...client.Option) *clientv3.Client {
	t.Helper()
	cfg.Logger = zap.NewNop()
	cfg = must(client.Configure(cfg, opts...))
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(loseAttempts))
	return connectStock(t, cfg)
}

func connectStock(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	cfg.Logger = zap.NewNop()
	cli := must(clientv3.New(cfg))
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}

func startSingle(t *testing.T) clientv3.Config {
	t.Helper()
	return configFor(startCluster(t, cluster.Config{Size: 1}))
}

func versionOf(t *testing.T, kv clientv3.KV, key string) int64 {
	t.Helper()
	if kvs := must(kv.Get(bounded(t), key)).Kvs; len(kvs) > 0 {
		return kvs[0].Version
	}
	return 0
}

func TestGuardedSwapAfterLoss(t *testing.T) {
	t.Parallel()
	cli := connectLossy(t, startSingle(t))
	swap := func(ctx context.Context, key string, revision int64) (*clientv3.TxnResponse, error) {
		return cli.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", revision)).
			Then(clientv3.OpPut(key, "new")).Else(clientv3.OpGet(key)).Commit()
	}
	require.True(t, must(swap((&loss{request: true}).in(t), "a", write(t, cli, "a", 1)[0])).Succeeded)
	require.EqualValues(t, 2, versionOf(t, cli, "a"))

	revision := write(t, cli, "b", 1)[0]
	_, err := swap(new(loss).in(t), "b", revision)
	require.Equal(t, retry.Unknown, retry.OutcomeOf(err), err)
	require.EqualValues(t, 2, versionOf(t, cli, "b"))
	require.False(t, must(swap(bounded(t), "b", revision)).Succeeded, "a true conflict")

	_, err = swap((&loss{request: true}).in(t), "created", 0)
	require.Equal(t, retry.Unknown, retry.OutcomeOf(err), err)
	require.Zero(t, versionOf(t, cli, "created"), "a create was sent again")
}

func TestLeasesAndCompactionsAfterLoss(t *testing.T) {
	t.Parallel()
	_, user := startWithAuth(t, cluster.Config{Size: 1})
	userCli, cli := connectLossy(t, user), connectLossy(t, startSingle(t))
	for _, request := range []bool{false, true} {
		lost := func() context.Context { earnRetry(t, cli); return (&loss{request: request}).in(t) }
		lease := must(cli.Grant(lost(), 100))
		require.EqualValues(t, 100, lease.TTL)
		require.Equal(t, []clientv3.LeaseStatus{{ID: lease.ID}}, must(cli.Leases(bounded(t))).Leases)

		revision := must(cli.Put(bounded(t), "k", "v", clientv3.WithLease(lease.ID))).Header.Revision
		require.Equal(t, revision+1, must(cli.Revoke(lost(), lease.ID)).Header.Revision)
		_, err := cli.Revoke(bounded(t), lease.ID)
		require.ErrorIs(t, err, rpctypes.ErrLeaseNotFound)

		require.Equal(t, revision+1, must(cli.Compact(lost(), revision)).Header.Revision)
		_, err = cli.Compact(bounded(t), revision)
		require.ErrorIs(t, err, rpctypes.ErrCompacted)

		must(userCli.Revoke(lost(), must(userCli.Grant(lost(), 100)).ID))
	}

	revoked := &loss{meanwhile: func() { must(cli.Revoke(bounded(t), 7)) }}
	_, err := pb.NewLeaseClient(cli.ActiveConnection()).LeaseGrant(revoked.in(t), &pb.LeaseGrantRequest{ID: 7, TTL: 100})
	require.Equal(t, retry.Unknown, retry.OutcomeOf(err), err)
	require.Empty(t, must(cli.Leases(bounded(t))).Leases, "a lease with the caller's own ID was granted twice")
}
