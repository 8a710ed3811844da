package tests

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/load"
)

// startOnce returns an exactly-once client with one receipt open, and a stock client.
func startOnce(t *testing.T, flags ...string) (once, other *clientv3.Client) {
	t.Helper()
	cfg := configFor(startCluster(t, etcdtest.Config{Size: 1, Flags: flags}))
	once = connectLossy(t, cfg, client.WithExactlyOnceWrites("receipts"))
	write(t, once, "first", 1)
	return once, connectStock(t, cfg)
}

func receiptsOf(t *testing.T, kv clientv3.KV) []*mvccpb.KeyValue {
	return must(kv.Get(bounded(t), "receipts/", clientv3.WithPrefix())).Kvs
}

func TestReceiptsAreBoundedLeasedAndInFormat(t *testing.T) {
	t.Parallel()
	once, other := startOnce(t)
	must(once.Txn(bounded(t)).Then(clientv3.OpPut("k", "v")).Commit())
	lease, receipts := must(other.Leases(bounded(t))).Leases[0].ID, receiptsOf(t, other)
	require.Len(t, receipts, 1)
	require.Equal(t, fmt.Sprintf("receipts/v1/%016x/1=2", lease), fmt.Sprintf("%s=%s", receipts[0].Key, receipts[0].Value))

	var writers sync.WaitGroup
	for range 8 {
		writers.Go(func() {
			for range 20 {
				_, err := once.Put(bounded(t), "shared", "v")
				assert.NoError(t, err)
			}
		})
	}
	writers.Wait()
	require.EqualValues(t, 160, versionOf(t, other, "shared"))
	require.LessOrEqual(t, len(receiptsOf(t, other)), 8)
	must(other.Revoke(bounded(t), lease))
	require.Empty(t, receiptsOf(t, other))
}

func TestWritesOutliveTheirReceipts(t *testing.T) {
	t.Parallel()
	once, other := startOnce(t)
	revoke := func(kv *mvccpb.KeyValue) { must(other.Revoke(bounded(t), clientv3.LeaseID(kv.Lease))) }
	rewrite := func(kv *mvccpb.KeyValue) { must(other.Put(bounded(t), string(kv.Key), string(kv.Value))) }
	for name, harm := range map[string]func(*mvccpb.KeyValue){
		"revoked":   revoke,
		"deleted":   func(*mvccpb.KeyValue) { must(other.Delete(bounded(t), "receipts", clientv3.WithPrefix())) },
		"rewritten": rewrite,
		"orphaned":  func(kv *mvccpb.KeyValue) { rewrite(kv); revoke(kv) },
	} {
		strike := func() {
			write(t, other, "noise", 3)
			for _, kv := range receiptsOf(t, other) {
				if kv.Lease != 0 {
					harm(kv)
				}
			}
			write(t, other, "noise", 2)
		}
		for i, l := range []*loss{{}, {request: true}, {meanwhile: strike}, {request: true, meanwhile: strike}} {
			key := fmt.Sprint(name, i)
			earnRetry(t, once)
			previous := write(t, once, key, 1)[0]
			if l.meanwhile == nil {
				strike()
			}
			resp, err := once.Put(l.in(t), key, "new", clientv3.WithPrevKV())
			require.NoError(t, err, key)
			stored := must(other.Get(bounded(t), key)).Kvs[0]
			require.Equal(t, []int64{2, stored.ModRevision, previous}, []int64{stored.Version, resp.Header.Revision, resp.PrevKv.GetModRevision()}, key)

			late := must(pb.NewKVClient(other.ActiveConnection()).Txn(bounded(t), l.sent.(*pb.TxnRequest)))
			require.False(t, late.Succeeded, key)
			require.EqualValues(t, 2, versionOf(t, other, key), key)
		}
	}
}

func TestReceiptsTellALateWriteFromTheNext(t *testing.T) {
	t.Parallel()
	once, other := startOnce(t)
	abandoned := &loss{request: true}
	ctx, cancel := context.WithCancel(abandoned.in(t))
	defer cancel()
	abandoned.meanwhile = cancel
	_, err := once.Put(ctx, "abandoned", "v")
	require.Equal(t, retry.Unknown, retry.OutcomeOf(err), err)

	next := &loss{request: true, meanwhile: func() {
		require.True(t, must(pb.NewKVClient(other.ActiveConnection()).Txn(bounded(t), abandoned.sent.(*pb.TxnRequest))).Succeeded)
	}}
	must(once.Put(next.in(t), "next", "v"))
	require.EqualValues(t, 1, versionOf(t, other, "abandoned"))
	require.EqualValues(t, 1, versionOf(t, other, "next"))
}

func TestReceiptsNeverInventAReply(t *testing.T) {
	t.Parallel()
	once, other := startOnce(t)
	compact := func() { must(other.Compact(bounded(t), write(t, other, "noise", 3)[2])) }
	must(once.Put((&loss{meanwhile: compact}).in(t), "k", "needs no history"))

	_, err := once.Put((&loss{meanwhile: compact}).in(t), "k", "v", clientv3.WithPrevKV())
	require.ErrorContains(t, err, "applied, reply unavailable")
	require.Equal(t, retry.Applied, retry.OutcomeOf(err))

	err = once.ActiveConnection().Invoke(bounded(t), pb.KV_Put_FullMethodName, &pb.PutRequest{Key: []byte("k")}, &emptypb.Empty{})
	require.Equal(t, retry.Applied, retry.OutcomeOf(err), err)

	_, err = once.Put((&loss{meanwhile: func() {
		must(other.Delete(bounded(t), "receipts", clientv3.WithPrefix()))
		compact()
	}}).in(t), "k", "v")
	require.Equal(t, retry.Unknown, retry.OutcomeOf(err), err)
	require.EqualValues(t, 4, versionOf(t, other, "k"))
	write(t, once, "k", 1)
}

func TestWritesOverTheReceiptsAreRefused(t *testing.T) {
	t.Parallel()
	once, other := startOnce(t)
	all := clientv3.OpDelete("", clientv3.WithPrefix())
	for _, op := range []clientv3.Op{all, clientv3.OpPut("receipts/v1/x", ""), clientv3.OpTxn(nil, nil, []clientv3.Op{all})} {
		_, err := once.Do(bounded(t), op)
		require.ErrorContains(t, err, "keeps its receipts")
		require.Equal(t, codes.InvalidArgument, status.Code(err))
		require.True(t, load.NotApplied(err))
	}
	require.EqualValues(t, 1, versionOf(t, other, "first"))
	must(once.Delete(bounded(t), "a", clientv3.WithRange("receipts/v1/")))
}

func TestReceiptsNeedPermission(t *testing.T) {
	t.Parallel()
	c, user := startWithAuth(t, etcdtest.Config{Size: 1})
	must(c.Admin().RoleGrantPermission(bounded(t), appUser, "writable", "", clientv3.PermissionType(clientv3.PermWrite)))
	othersLease, ownLease := must(c.Admin().Grant(bounded(t), 600)).ID, must(c.Admin().Grant(bounded(t), 600)).ID
	must(c.Admin().Put(bounded(t), "k", "v", clientv3.WithLease(othersLease)))
	_, err := connect(t, user, client.WithExactlyOnceWrites("receipts")).Put(bounded(t), "app/k", "v")
	require.ErrorContains(t, err, `permission to read and write the keys under "receipts/v1/"`)
	require.True(t, load.NotApplied(err))

	allowed := connect(t, user, client.WithExactlyOnceWrites("app/receipts"))
	write(t, allowed, "app/k", 1)
	require.EqualValues(t, 1, versionOf(t, allowed, "app/k"))
	forbiddenPut, own := clientv3.OpPut("k", "v"), []clientv3.Op{clientv3.OpPut("app/k", "v")}
	for name, op := range map[string]clientv3.Op{
		"put":                  forbiddenPut,
		"previous value":       clientv3.OpPut("writable", "v", clientv3.WithPrevKV()),
		"lease":                clientv3.OpPut("app/k", "v", clientv3.WithLease(othersLease)),
		"comparison":           clientv3.OpTxn([]clientv3.Cmp{clientv3.Compare(clientv3.Version("k"), "=", 0)}, own, nil),
		"success branch":       clientv3.OpTxn(nil, []clientv3.Op{forbiddenPut}, nil),
		"failure branch read":  clientv3.OpTxn(nil, own, []clientv3.Op{clientv3.OpGet("k")}),
		"failure branch write": clientv3.OpTxn(nil, own, []clientv3.Op{forbiddenPut}),
	} {
		_, err = allowed.Do(bounded(t), op)
		require.ErrorIs(t, err, rpctypes.ErrPermissionDenied, name)
	}
	must(allowed.Put(bounded(t), "app/leased", "v", clientv3.WithLease(ownLease), clientv3.WithPrevKV()))
	require.Len(t, must(c.Admin().TimeToLive(bounded(t), ownLease, clientv3.WithAttachedKeys())).Keys, 1)
	for i, succeeds := range []bool{true, false} {
		resp := must(allowed.Txn(bounded(t)).If(clientv3.Compare(clientv3.Version("app/k"), "=", 1)).Then(own...).Else(own...).Commit())
		require.Equal(t, succeeds, resp.Succeeded)
		require.Len(t, resp.Responses, 1)
		require.EqualValues(t, i+2, versionOf(t, allowed, "app/k"))
	}
}

func TestReceiptsYieldToRequestLimits(t *testing.T) {
	t.Parallel()
	once, other := startOnce(t, "--max-request-bytes=4096", "--max-txn-ops=8")
	var puts []clientv3.Op
	for i := range 9 {
		puts = append(puts, clientv3.OpPut(fmt.Sprint("k", i), "v"))
	}
	require.Len(t, must(once.Txn(bounded(t)).Then(puts[:8]...).Commit()).Responses, 8)
	_, err := once.Txn(bounded(t)).Then(puts...).Commit()
	require.ErrorIs(t, err, rpctypes.ErrTooManyOps)
	require.EqualValues(t, 1, versionOf(t, other, "k0"))

	mark := receiptsOf(t, other)[0].Value
	must(once.Put(bounded(t), "big", strings.Repeat("x", 4050)))
	require.Equal(t, mark, receiptsOf(t, other)[0].Value, "the write fitted with its receipt")
	_, err = once.Put(bounded(t), "big", strings.Repeat("x", 4096))
	require.ErrorIs(t, err, rpctypes.ErrRequestTooLarge)
	require.EqualValues(t, 1, versionOf(t, other, "big"))

	_, err = once.Put((&loss{method: pb.KV_Put_FullMethodName}).in(t), "big", strings.Repeat("x", 4050))
	require.Equal(t, retry.Unknown, retry.OutcomeOf(err), err)
	require.EqualValues(t, 2, versionOf(t, other, "big"), "a write without a receipt was sent again")
}

func TestFullDatabaseTakesDeletesButNoPuts(t *testing.T) {
	t.Parallel()
	once, other := startOnce(t)
	write(t, other, "second", 1)
	alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: pb.AlarmType_NOSPACE, MemberID: must(other.Get(bounded(t), "k")).Header.MemberId}
	must(pb.NewMaintenanceClient(other.ActiveConnection()).Alarm(bounded(t), alarm))
	fresh := connect(t, clientv3.Config{Endpoints: other.Endpoints()}, client.WithExactlyOnceWrites("receipts"))
	for key, cli := range map[string]*clientv3.Client{"first": once, "second": fresh} {
		_, err := cli.Txn(bounded(t)).Then(clientv3.OpPut("k", "v")).Commit()
		require.ErrorIs(t, err, rpctypes.ErrNoSpace)
		require.EqualValues(t, 1, must(cli.Delete(bounded(t), key)).Deleted)
	}
	require.Zero(t, versionOf(t, other, "k"))
}
