package tests

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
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
	"github.com/outrigger/outrigger/etcdtest"
)

const batchCallers = 48

// batchTap counts the batches that etcd has accepted, and can lose the reply to one.
type batchTap struct {
	reads, writes atomic.Int64
	loseNext      atomic.Bool
}

func (b *batchTap) intercept(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	err := invoker(ctx, method, req, reply, cc, opts...)
	txn, _ := req.(*pb.TxnRequest)
	ops := txn.GetSuccess()
	if len(ops) > 0 && ops[0].GetRequestTxn() != nil { // under a receipt
		ops = ops[0].GetRequestTxn().GetSuccess()
	}
	switch {
	case err != nil || len(ops) < 3:
	case ops[0].GetRequestRange() != nil:
		b.reads.Add(1)
	default:
		b.writes.Add(1)
		if b.loseNext.Swap(false) {
			proto.Reset(reply.(proto.Message))
			return status.Error(codes.Unavailable, "the connection broke")
		}
	}
	return err
}

func connectBatched(t *testing.T, cfg clientv3.Config, opts ...client.Option) (*clientv3.Client, *batchTap) {
	t.Helper()
	tap := new(batchTap)
	cfg.Logger = zap.NewNop()
	cfg = must(client.Configure(cfg, append(opts, client.WithReadBatching(), client.WithWriteBatching())...))
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(tap.intercept))
	return connectStock(t, cfg), tap
}

func eachCaller(call func(i int)) {
	var calls sync.WaitGroup
	for i := range batchCallers {
		calls.Go(func() { call(i) })
	}
	calls.Wait()
}

// answerTo returns an operation's reply without its revisions, or its error.
func answerTo(t *testing.T, kv clientv3.KV, op clientv3.Op) string {
	resp, err := kv.Do(bounded(t), op)
	var reply proto.Message
	switch {
	case err != nil:
		return err.Error()
	case op.IsGet():
		reply = (*pb.RangeResponse)(resp.Get())
	case op.IsPut():
		reply = (*pb.PutResponse)(resp.Put())
	case op.IsDelete():
		reply = (*pb.DeleteRangeResponse)(resp.Del())
	default:
		reply = (*pb.TxnResponse)(resp.Txn())
	}
	clearRevisions(reply.ProtoReflect())
	return fmt.Sprint(reply)
}

// mixedAnswers has each caller work on keys of its own, and leave none. A few ask for what etcd refuses.
func mixedAnswers(t *testing.T, kv clientv3.KV) (answers [batchCallers][]string) {
	eachCaller(func(i int) {
		dir := fmt.Sprintf("app/%d/", i)
		a, b := dir+"a", dir+"b"
		ops := []clientv3.Op{
			clientv3.OpGet(a), clientv3.OpPut(a, dir), clientv3.OpPut(b, "1"), clientv3.OpGet(a), clientv3.OpGet("app/absent"),
			clientv3.OpPut(b, "2", clientv3.WithPrevKV()), clientv3.OpGet(b, clientv3.WithKeysOnly()),
			clientv3.OpGet(dir, clientv3.WithPrefix(), clientv3.WithLimit(1)), clientv3.OpGet(dir, clientv3.WithPrefix(), clientv3.WithCountOnly()),
			clientv3.OpGet(dir, clientv3.WithPrefix()), clientv3.OpGet(dir, clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByKey, clientv3.SortDescend)),
			clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpGet(b), clientv3.OpGet(a)}, nil),
			clientv3.OpDelete(a, clientv3.WithPrevKV()), clientv3.OpDelete(b), clientv3.OpDelete(b), clientv3.OpGet(b),
		}
		refused := []clientv3.Op{
			clientv3.OpGet("secret"), clientv3.OpPut("secret", "v"), clientv3.OpDelete("secret"),
			clientv3.OpPut(a, "v", clientv3.WithLease(12345)), clientv3.OpPut(dir+"absent", "", clientv3.WithIgnoreValue()),
		}
		for step, op := range ops {
			answers[i] = append(answers[i], answerTo(t, kv, op))
			if i < len(refused) && step%4 == 0 {
				answers[i] = append(answers[i], answerTo(t, kv, refused[i]))
			}
		}
	})
	return answers
}

func TestBatchedAnswersAreClientv3s(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][]string{"default": nil, "few operations": {"--max-txn-ops=12"}} {
		t.Run(name, func(t *testing.T) {
			_, user := startWithAuth(t, etcdtest.Config{Size: 1, Flags: flags})
			want := mixedAnswers(t, connectStock(t, user))
			require.Contains(t, want[1], rpctypes.ErrPermissionDenied.Error())
			require.Contains(t, want[3], rpctypes.ErrLeaseNotFound.Error())
			for _, opts := range [][]client.Option{nil, {client.WithExactlyOnceWrites("app/receipts")}} {
				cli, tap := connectBatched(t, user, opts...)
				eventually(t, "reads and writes are batched", func() bool {
					require.Equal(t, want, mixedAnswers(t, cli))
					return tap.reads.Load() > 0 && tap.writes.Load() > 0
				})
			}
		})
	}
}

func TestBatchedExactlyOnceWritesSurviveALostReply(t *testing.T) {
	t.Parallel()
	cli, tap := connectBatched(t, startSingle(t), client.WithExactlyOnceWrites("receipts"))
	tap.loseNext.Store(true)
	var rounds int64
	eventually(t, "a reply is lost", func() bool {
		rounds++
		eachCaller(func(i int) {
			resp, err := cli.Put(bounded(t), fmt.Sprint(i), "v")
			if assert.NoError(t, err) {
				stored := must(cli.Get(bounded(t), fmt.Sprint(i))).Kvs[0]
				assert.Equal(t, rounds, stored.Version)
				assert.Equal(t, stored.ModRevision, resp.Header.Revision)
			}
		})
		return !tap.loseNext.Load()
	})
}

func TestBatchedCallsReadAndFreeAFullDatabase(t *testing.T) {
	t.Parallel()
	cfg := configFor(startCluster(t, etcdtest.Config{Size: 1, Flags: []string{"--quota-backend-bytes=1000000"}}))
	cli, _ := connectBatched(t, cfg)
	eachCaller(func(i int) { assert.NoError(t, errorOf(cli.Put(bounded(t), fmt.Sprint(i), "v"))) })
	// Writes that etcd has yet to flush do not count, so these take it past its quota.
	eventually(t, "the database is full", func() bool {
		var full atomic.Bool
		eachCaller(func(int) {
			if errorOf(cli.Put(bounded(t), "filler", strings.Repeat("x", 100<<10))) == rpctypes.ErrNoSpace {
				full.Store(true)
			}
		})
		return full.Load()
	})
	eachCaller(func(i int) { assert.NoError(t, errorOf(cli.Get(bounded(t), fmt.Sprint(i)))) })
	eachCaller(func(i int) { assert.NoError(t, errorOf(cli.Delete(bounded(t), fmt.Sprint(i)))) })
}

func TestBatchedWritesKeepWithinTheReceiveLimit(t *testing.T) {
	t.Parallel()
	cfg := startSingle(t)
	cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = 16<<10, 16<<10
	stock := connectStock(t, cfg)
	eachCaller(func(i int) {
		assert.NoError(t, errorOf(stock.Put(bounded(t), fmt.Sprint(i), strings.Repeat("x", 10<<10))))
	})
	cli, _ := connectBatched(t, cfg)
	eachCaller(func(i int) {
		assert.NoError(t, errorOf(cli.Put(bounded(t), fmt.Sprint(i), "", clientv3.WithIgnoreValue(), clientv3.WithPrevKV())))
	})
	eachCaller(func(i int) { assert.NoError(t, errorOf(cli.Delete(bounded(t), fmt.Sprint(i), clientv3.WithPrevKV()))) })
}
