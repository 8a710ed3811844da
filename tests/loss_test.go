package tests

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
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
	// sent and reply are the lost attempt's.
	sent, reply proto.Message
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
		_ = invoker(ctx, pb.Maintenance_Status_FullMethodName, &pb.StatusRequest{}, &pb.StatusResponse{}, cc, opts...)
	} else {
		l.reply = reply.(proto.Message).ProtoReflect().New().Interface()
		_ = invoker(ctx, method, req, l.reply, cc, opts...)
	}
	if l.meanwhile != nil {
		l.meanwhile()
	}
	return status.Error(codes.Unavailable, "the connection broke")
}

// earnRetry pays the retry budget for one loss, which no member's failure explains.
func earnRetry(t *testing.T, kv clientv3.KV) {
	var calls sync.WaitGroup
	for range 10 {
		calls.Go(func() { assert.NoError(t, errorOf(kv.Get(bounded(t), "k", clientv3.WithSerializable()))) })
	}
	calls.Wait()
}

func connectLossy(t *testing.T, cfg clientv3.Config, opts ...client.Option) *clientv3.Client {
	t.Helper()
	cfg.Logger = zap.NewNop()
	cfg = must(client.Configure(cfg, opts...))
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(loseAttempts))
	return connectStock(t, cfg)
}

func connectStock(t testing.TB, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	cfg.Logger = zap.NewNop()
	cli := must(clientv3.New(cfg))
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}

func startSingle(t *testing.T) clientv3.Config {
	t.Helper()
	return configFor(startCluster(t, etcdtest.Config{Size: 1}))
}

func versionOf(t *testing.T, kv clientv3.KV, key string) int64 {
	t.Helper()
	if kvs := must(kv.Get(bounded(t), key)).Kvs; len(kvs) > 0 {
		return kvs[0].Version
	}
	return 0
}
