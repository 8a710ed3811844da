package tests

import (
	"context"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/retry"
)

// opMaker draws operations on the keys a to f. Equal seeds give equal operations, but
// for revisions, which are those of the same earlier writes in each cluster.
type opMaker struct {
	*rand.Rand
	revisions []int64
}

func (m *opMaker) key() string { return string(rune('a' + m.IntN(6))) }

func (m *opMaker) revision() int64 {
	return m.revisions[max(0, len(m.revisions)-1-m.IntN(6))]
}

func (m *opMaker) some(opts ...clientv3.OpOption) (chosen []clientv3.OpOption) {
	for _, opt := range opts {
		if m.IntN(len(opts)+1) < 2 {
			chosen = append(chosen, opt)
		}
	}
	return chosen
}

func (m *opMaker) compare() clientv3.Cmp {
	key, result := m.key(), []string{"=", "!=", "<", ">"}[m.IntN(4)]
	c := []clientv3.Cmp{
		clientv3.Compare(clientv3.Value(key), result, m.key()),
		clientv3.Compare(clientv3.Version(key), result, m.IntN(3)),
		clientv3.Compare(clientv3.ModRevision(key), result, m.revision()),
		clientv3.Compare(clientv3.CreateRevision(key), result, m.revision()),
		clientv3.Compare(clientv3.LeaseValue(key), result, m.IntN(2)),
	}[m.IntN(5)]
	if m.IntN(3) == 0 {
		return c.WithRange(m.key())
	}
	return c
}

func (m *opMaker) op(depth int) clientv3.Op {
	switch kind := m.IntN(8); {
	case kind < 2:
		return clientv3.OpPut(m.key(), m.key(), m.some(clientv3.WithPrevKV(), clientv3.WithLease(1))...)
	case kind < 3:
		return clientv3.OpDelete(m.key(), m.some(clientv3.WithPrevKV(), clientv3.WithRange(m.key()))...)
	case depth == 2 || depth > 0 && kind < 6:
		return clientv3.OpGet(m.key(), append(m.some(
			clientv3.WithLimit(2), clientv3.WithKeysOnly(), clientv3.WithCountOnly(), clientv3.WithRev(m.revision()), clientv3.WithMinModRev(m.revision()),
			clientv3.WithSort(clientv3.SortTarget(m.IntN(5)), clientv3.SortOrder(m.IntN(3)))), m.some(clientv3.WithRange("f\x00"), clientv3.WithSerializable())...)...)
	}
	var ifs []clientv3.Cmp
	for range m.IntN(3) {
		ifs = append(ifs, m.compare())
	}
	var branches [2][]clientv3.Op
	for range m.IntN(7) {
		i := m.IntN(2)
		branches[i] = append(branches[i], m.op(depth+1))
	}
	return clientv3.OpTxn(ifs, branches[0], branches[1])
}

// do returns the reply as a message.
func (m *opMaker) do(ctx context.Context, kv clientv3.KV) (proto.Message, error) {
	resp, err := kv.Do(ctx, m.op(0))
	switch {
	case resp.Put() != nil:
		return (*pb.PutResponse)(resp.Put()), err
	case resp.Del() != nil:
		return (*pb.DeleteRangeResponse)(resp.Del()), err
	}
	return (*pb.TxnResponse)(resp.Txn()), err
}

func clearRevisions(m protoreflect.Message) {
	m.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch name := field.Name(); {
		case name == "header" || name == "mod_revision" || name == "create_revision":
			m.Clear(field)
		case field.IsList():
			for i := range value.List().Len() {
				clearRevisions(value.List().Get(i).Message())
			}
		case field.Message() != nil:
			clearRevisions(value.Message())
		}
		return true
	})
}

// lostReply is what the user's operation was answered inside the receipt's Txn.
func lostReply(outer *pb.TxnResponse) proto.Message {
	op := outer.Responses[0]
	if put := op.GetResponsePut(); put != nil {
		put.Header = outer.Header
		return put
	}
	if del := op.GetResponseDeleteRange(); del != nil {
		del.Header = outer.Header
		return del
	}
	op.GetResponseTxn().Header = outer.Header
	return op.GetResponseTxn()
}

func TestRebuiltRepliesAreTheTrueOnes(t *testing.T) {
	t.Parallel()
	reserve(t, flatOut)
	once, other := startOnce(t)
	compareWithStock(t, once, other, true)
}

// Probes that have no token are denied the version, so the client takes the server for an old one.
func TestUnnestedRepliesAreTheTrueOnes(t *testing.T) {
	t.Parallel()
	reserve(t, flatOut)
	c, root := startWithAuth(t, etcdtest.Config{Size: 1})
	root.Username, root.Password = etcdtest.RootUser, etcdtest.RootPassword
	other := connectStock(t, root)
	token := must(other.Authenticate(bounded(t), root.Username, root.Password)).Token
	cfg := configFor(c)
	cfg.DialOptions = []grpc.DialOption{grpc.WithUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return invoker(metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, token), method, req, reply, cc, opts...)
		})}
	once := connectLossy(t, cfg, client.WithExactlyOnceWrites("receipts"))
	write(t, once, "first", 1)

	first := &loss{}
	must(once.Txn(first.in(t)).Then(clientv3.OpPut("first", "again")).Commit())
	require.NotNil(t, first.sent.(*pb.TxnRequest).Success[0].GetRequestPut(), "the Txn was nested")
	require.EqualValues(t, 2, versionOf(t, other, "first"))
	compareWithStock(t, once, other, false)
}

// compareWithStock runs random operations through once, losing the first reply to each,
// and through clientv3 on a cluster of its own.
func compareWithStock(t *testing.T, once, other *clientv3.Client, nested bool) {
	const seed, steps = 1, 500
	stock := connectStock(t, startSingle(t))
	for _, cli := range []*clientv3.Client{stock, other} {
		must(pb.NewLeaseClient(cli.ActiveConnection()).LeaseGrant(bounded(t), &pb.LeaseGrantRequest{ID: 1, TTL: 600}))
	}
	plain := &opMaker{rand.New(rand.NewPCG(seed, 0)), []int64{1}}
	lossy := &opMaker{rand.New(rand.NewPCG(seed, 0)), []int64{1}}
	settled, unavailable := 0, 0
	for step := range steps {
		want, refusal := plain.do(bounded(t), stock)
		earnRetry(t, once)
		l := &loss{method: pb.KV_Txn_FullMethodName}
		if refusal != nil {
			l.struck.Store(true)
		}
		got, err := lossy.do(l.in(t), once)
		if refusal != nil {
			require.Equal(t, refusal, err, "step %d", step)
			continue
		}
		if revision := want.(interface{ GetHeader() *pb.ResponseHeader }).GetHeader().Revision; revision > plain.revisions[len(plain.revisions)-1] {
			plain.revisions, lossy.revisions = append(plain.revisions, revision), append(lossy.revisions, must(other.Get(bounded(t), "k")).Header.Revision)
		}
		if err != nil {
			require.ErrorContains(t, err, "applied, reply unavailable: an operation ran between two writes", "step %d", step)
			require.Equal(t, retry.Applied, retry.OutcomeOf(err))
			unavailable++
			continue
		}
		if rpc.PlanFor(pb.KV_Txn_FullMethodName, l.sent).Kind == rpc.Write { // reads get no receipt
			if settled++; nested {
				truth := lostReply(l.reply.(*pb.TxnResponse))
				require.True(t, proto.Equal(truth, got), "step %d: %v\nlost %v\n got %v", step, l.sent, truth, got)
			}
		}
		clearRevisions(want.ProtoReflect())
		clearRevisions(got.ProtoReflect())
		require.True(t, proto.Equal(want, got), "step %d: %v\nwant %v\n got %v", step, l.sent, want, got)
	}
	t.Logf("%d writes settled, %d replies unavailable", settled, unavailable)
	require.Greater(t, settled, steps/2)
}
