package tests

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/lock"
)

// A lease of longTTL outlasts patience, so no test passes just because it ran out.
const shortTTL, longTTL = 2 * time.Second, 10 * time.Minute

// onBothClients runs a test on a member of its own, with clients that obey a loss.
func onBothClients(t *testing.T, test func(t *testing.T, m *etcdtest.Member, cli, admin *clientv3.Client)) {
	t.Parallel()
	for name, dial := range map[string]func(*testing.T, clientv3.Config) *clientv3.Client{
		"outrigger": func(t *testing.T, cfg clientv3.Config) *clientv3.Client { return connectLossy(t, cfg) },
		"clientv3": func(t *testing.T, cfg clientv3.Config) *clientv3.Client {
			cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(loseAttempts))
			return connectStock(t, cfg)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, etcdtest.Config{Size: 1})
			test(t, c.Members()[0], dial(t, configFor(c)), c.Admin())
		})
	}
}

// lockSession returns a session that ends with its client.
func lockSession(cli *clientv3.Client, ttl time.Duration) *lock.Session {
	return must(lock.NewSession(cli, ttl))
}

func queueOf(t *testing.T, kv clientv3.KV, name string) []*mvccpb.KeyValue {
	return must(kv.Get(bounded(t), name+"/", clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByCreateRevision, clientv3.SortAscend))).Kvs
}

func awaitQueue(t *testing.T, kv clientv3.KV, name string, length int) {
	t.Helper()
	eventually(t, fmt.Sprint(name, " has a queue of ", length), func() bool { return len(queueOf(t, kv, name)) == length })
}

// inBackground starts a call, and returns a function that waits for its result.
func inBackground[T any](ctx context.Context, call func(context.Context, string) (T, error), name string) func() (T, error) {
	result := sync.OnceValues(func() (T, error) { return call(ctx, name) })
	go func() { _, _ = result() }()
	return result
}

func errorOf[T any](_ T, err error) error { return err }

func causeOfEnd(ctx context.Context, t *testing.T) error {
	t.Helper()
	eventually(t, "the hold ends", func() bool { return ctx.Err() != nil })
	return context.Cause(ctx)
}

func TestLockIsFairAndKeepsItsKeyFormat(t *testing.T) {
	onBothClients(t, func(t *testing.T, _ *etcdtest.Member, cli, admin *clientv3.Client) {
		ctx, session := bounded(t), lockSession(cli, longTTL)
		held := must(session.TryLock(ctx, "l"))
		require.ErrorIs(t, errorOf(session.TryLock(ctx, "l")), lock.ErrLocked)
		require.NoError(t, must(session.TryLock(ctx, "l2")).Release(ctx))
		var waiters []func() (*lock.Held, error)
		for i := range 10 {
			waiters = append(waiters, inBackground(ctx, session.Lock, "l"))
			awaitQueue(t, admin, "l", i+2)
		}
		queue := queueOf(t, admin, "l")
		require.Equal(t, fmt.Sprintf("l/%x-1", queue[0].Lease), string(queue[0].Key))
		require.Equal(t, fmt.Sprintf("l/%x-b", queue[0].Lease), string(queue[10].Key), "the numbers of ended acquisitions are used again")
		require.Empty(t, queue[0].Value)

		for i, waiter := range waiters {
			must(held.Txn(ctx, clientv3.OpPut("k", "v")))
			require.NoError(t, held.Release(ctx))
			require.ErrorIs(t, context.Cause(held.Context()), lock.ErrReleased)
			held = must(waiter())
			require.EqualValues(t, queue[i+1].CreateRevision, held.Token())
			require.Equal(t, held.Key(), string(queueOf(t, admin, "l")[0].Key))
		}
	})
}

func TestLockExcludesGoroutinesAndConcurrencyMutex(t *testing.T) {
	onBothClients(t, func(t *testing.T, _ *etcdtest.Member, cli, admin *clientv3.Client) {
		ctx, session := bounded(t), lockSession(cli, longTTL)
		mutex := concurrency.NewMutex(must(concurrency.NewSession(cli)), "l")
		require.NoError(t, mutex.Lock(ctx))
		require.ErrorIs(t, errorOf(session.TryLock(ctx, "l")), lock.ErrLocked)
		require.NoError(t, mutex.Unlock(ctx))

		var inside atomic.Int32
		work := func() {
			assert.EqualValues(t, 1, inside.Add(1))
			must(admin.Put(ctx, "k", "v"))
			inside.Add(-1)
		}
		var rivals sync.WaitGroup
		for range 3 {
			rivals.Go(func() {
				for range 10 {
					held := must(session.Lock(ctx, "l"))
					work()
					assert.NoError(t, held.Release(ctx))
				}
			})
		}
		for range 10 {
			assert.NoError(t, mutex.Lock(ctx))
			work()
			assert.NoError(t, mutex.Unlock(ctx))
		}
		rivals.Wait()
		require.Empty(t, queueOf(t, admin, "l"))
	})
}

func TestReleaseWakesOneWaiter(t *testing.T) {
	t.Parallel()
	const waiters = 10
	c := startCluster(t, etcdtest.Config{Size: 1})
	ctx := bounded(t)
	cli, tap := connectTapped(t, configFor(c))
	txns := func() float64 {
		return must(c.Members()[0].Metric(ctx, "grpc_server_started_total", "grpc_method=Txn"))
	}
	before := txns()
	mutex := concurrency.NewMutex(must(concurrency.NewSession(c.Admin())), "l")
	require.NoError(t, mutex.Lock(ctx))
	var results []func() (*lock.Held, error)
	for i := range waiters {
		results = append(results, inBackground(ctx, lockSession(cli, longTTL).Lock, "l"))
		awaitQueue(t, cli, "l", i+2)
	}
	// Each waiter finds the lock taken, joins, and looks once for each of its two watches.
	settled := before + 1 + 4*waiters
	eventually(t, "the waiters are at rest", func() bool { return txns() == settled })
	require.NoError(t, mutex.Unlock(ctx))
	must(results[0]())
	require.Equal(t, settled+1, txns())
	require.EqualValues(t, 1, tap.watchEvents.Load())
}

func TestLockSettlesLostReplies(t *testing.T) {
	onBothClients(t, func(t *testing.T, _ *etcdtest.Member, cli, admin *clientv3.Client) {
		ctx, session := bounded(t), lockSession(cli, longTTL)
		for _, acquire := range []func(context.Context, string) (*lock.Held, error){session.Lock, session.TryLock} {
			for _, request := range []bool{false, true} {
				onAcquire := &loss{request: request, method: pb.KV_Txn_FullMethodName}
				old := must(acquire(onAcquire.in(t), "l"))
				queue := queueOf(t, admin, "l")
				require.Len(t, queue, 1)
				require.EqualValues(t, queue[0].CreateRevision, old.Token())

				onRelease := &loss{request: request}
				require.NoError(t, old.Release(onRelease.in(t)))
				require.True(t, onAcquire.struck.Load() && onRelease.struck.Load())
				require.Empty(t, queueOf(t, admin, "l"))

				next := must(session.TryLock(ctx, "l"))
				require.NoError(t, old.Release(ctx))
				require.NoError(t, errorOf(next.Txn(ctx)), "a repeated release ended a later hold")
				require.NoError(t, next.Release(ctx))
			}
		}
	})
}

func TestLockAttemptThatArrivesLateLeavesNoKey(t *testing.T) {
	onBothClients(t, func(t *testing.T, _ *etcdtest.Member, cli, admin *clientv3.Client) {
		ctx := bounded(t)
		arriveLate := func(session *lock.Session) error {
			lost := &loss{request: true, method: pb.KV_Txn_FullMethodName}
			require.NoError(t, must(session.Lock(lost.in(t), "l")).Release(ctx))
			return errorOf(pb.NewKVClient(admin.ActiveConnection()).Txn(ctx, lost.sent.(*pb.TxnRequest)))
		}
		_ = arriveLate(lockSession(cli, longTTL)) // refused, or revoked with its lease
		awaitQueue(t, admin, "l", 0)

		session := lockSession(cli, 2*shortTTL)
		other := must(session.Lock(ctx, "other"))
		require.NoError(t, arriveLate(session), "the other hold keeps the lease alive")
		awaitQueue(t, admin, "l", 0)
		must(other.Txn(ctx))
	})
}

func TestLockRepeatsAStepThatGetsNoAnswer(t *testing.T) {
	t.Parallel()
	cfg := startSingle(t)
	var stalled atomic.Bool
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if method == pb.KV_Txn_FullMethodName && !stalled.Swap(true) {
				<-ctx.Done()
			}
			return invoker(ctx, method, req, reply, cc, opts...)
		}))
	require.NoError(t, errorOf(lockSession(connectStock(t, cfg), shortTTL).Lock(bounded(t), "l")))
}

func TestCancelledWaiterLeavesNoKey(t *testing.T) {
	onBothClients(t, func(t *testing.T, _ *etcdtest.Member, cli, admin *clientv3.Client) {
		session := lockSession(cli, longTTL)
		held := must(session.Lock(bounded(t), "l"))
		ctx, cancel := context.WithCancel(bounded(t))
		waiter := inBackground(ctx, session.Lock, "l")
		awaitQueue(t, admin, "l", 2)
		cancel()
		require.ErrorIs(t, errorOf(waiter()), context.Canceled)
		awaitQueue(t, admin, "l", 1)

		lost := &loss{method: pb.KV_Txn_FullMethodName}
		ctx, lost.meanwhile = context.WithCancel(lost.in(t))
		require.ErrorIs(t, errorOf(session.Lock(ctx, "l")), context.Canceled)
		awaitQueue(t, admin, "l", 1)

		must(held.Txn(bounded(t)))
		require.ErrorIs(t, held.Release(ctx), context.Canceled)
		awaitQueue(t, admin, "l", 0)
	})
}

func TestHolderThatIsCutOffIsToldFirstAndFenced(t *testing.T) {
	onBothClients(t, func(t *testing.T, m *etcdtest.Member, cli, admin *clientv3.Client) {
		ctx, session := bounded(t), lockSession(cli, shortTTL)
		first := must(session.Lock(ctx, "l"))
		m.Blackhole()
		second := must(lockSession(admin, longTTL).Lock(ctx, "l"))
		require.ErrorIs(t, context.Cause(first.Context()), lock.ErrExpired)
		require.Greater(t, second.Token(), first.Token())

		require.NoError(t, m.Heal())
		eventually(t, "the client is back", func() bool { return errorOf(cli.Get(ctx, "k")) == nil })
		require.ErrorIs(t, errorOf(first.Txn(ctx, clientv3.OpPut("k", "stale"))), lock.ErrLost)
		require.Zero(t, versionOf(t, admin, "k"))
		require.NoError(t, first.Release(ctx))
		must(second.Txn(ctx))
		require.NoError(t, second.Release(ctx))
		require.Greater(t, must(session.Lock(ctx, "l")).Token(), second.Token())
	})
}

func TestHolderLearnsOfALostKeyAndTheSessionGoesOn(t *testing.T) {
	onBothClients(t, func(t *testing.T, _ *etcdtest.Member, cli, admin *clientv3.Client) {
		ctx, session := bounded(t), lockSession(cli, longTTL)
		held := must(session.Lock(ctx, "l"))
		must(admin.Delete(ctx, held.Key()))
		require.ErrorIs(t, causeOfEnd(held.Context(), t), lock.ErrLost)

		held = must(session.Lock(ctx, "l"))
		must(admin.Revoke(ctx, clientv3.LeaseID(queueOf(t, admin, "l")[0].Lease)))
		require.ErrorIs(t, causeOfEnd(held.Context(), t), lock.ErrLost)
		must(must(session.Lock(ctx, "l")).Txn(ctx))
	})
}

// deposedLessor confirms renewals as a deposed leader does: in its own term, and to no effect.
type deposedLessor struct {
	clientv3.Lease
	term uint64
}

func (l deposedLessor) KeepAliveOnce(_ context.Context, id clientv3.LeaseID) (*clientv3.LeaseKeepAliveResponse, error) {
	return &clientv3.LeaseKeepAliveResponse{ResponseHeader: &pb.ResponseHeader{RaftTerm: l.term}, ID: id, TTL: 2}, nil
}

func TestRenewalCountsOnlyFromThePresentLeader(t *testing.T) {
	t.Parallel()
	cfg, ctx := startSingle(t), bounded(t)
	cli, misled := connectStock(t, cfg), connectStock(t, cfg)
	misled.Lease = deposedLessor{misled.Lease, must(cli.Get(ctx, "k")).Header.GetRaftTerm() - 1}
	renewed := must(lockSession(cli, 3*time.Second).Lock(ctx, "other"))
	held := must(lockSession(misled, 3*time.Second).Lock(ctx, "l"))
	must(lockSession(cli, longTTL).Lock(ctx, "l"))
	require.ErrorIs(t, context.Cause(held.Context()), lock.ErrExpired)
	require.NoError(t, renewed.Context().Err(), "the older hold lives on true renewals")
}

func TestHolderOnAnIsolatedLeaderIsToldFirst(t *testing.T) {
	t.Parallel()
	c, ctx := startCluster(t, etcdtest.Config{}), bounded(t)
	leader, follower := must(c.Leader(ctx)), must(c.Follower(ctx))
	sessionOn := func(m *etcdtest.Member) *lock.Session {
		return lockSession(connectStock(t, clientv3.Config{Endpoints: []string{m.Endpoint()}}), shortTTL)
	}
	held := must(sessionOn(leader).Lock(ctx, "l"))
	leader.Isolate()
	require.Greater(t, must(sessionOn(follower).Lock(ctx, "l")).Token(), held.Token())
	require.ErrorIs(t, context.Cause(held.Context()), lock.ErrExpired)
}

func TestClosingEndsHoldsAndWaits(t *testing.T) {
	onBothClients(t, func(t *testing.T, m *etcdtest.Member, cli, admin *clientv3.Client) {
		ctx, session := bounded(t), lockSession(cli, longTTL)
		held := must(session.Lock(ctx, "l"))
		waiter := inBackground(ctx, session.Lock, "l")
		awaitQueue(t, admin, "l", 2)
		require.NoError(t, session.Close(ctx))
		require.ErrorIs(t, context.Cause(held.Context()), lock.ErrClosed)
		require.ErrorIs(t, errorOf(waiter()), lock.ErrClosed)
		require.ErrorIs(t, errorOf(session.Lock(ctx, "l")), lock.ErrClosed)
		require.Empty(t, queueOf(t, admin, "l"))
		require.Empty(t, must(admin.Leases(ctx)).Leases)
		require.NoError(t, held.Release(ctx))
		require.NoError(t, session.Close(ctx))

		held = must(lockSession(cli, longTTL).Lock(ctx, "l"))
		m.DropReplies()
		session = lockSession(cli, longTTL)
		waiter = inBackground(ctx, session.Lock, "l")
		eventually(t, "a grant is under way", func() bool { return len(must(admin.Leases(ctx)).Leases) > 1 })
		require.NoError(t, session.Close(ctx))
		require.ErrorIs(t, errorOf(waiter()), lock.ErrClosed)

		_ = cli.Close() // it reports its own cancellation
		require.ErrorIs(t, causeOfEnd(held.Context(), t), lock.ErrClosed)
	})
}

func TestLocksRefuseBadInput(t *testing.T) {
	t.Parallel()
	cli, ctx := connectStock(t, startSingle(t)), bounded(t)
	one := []*clientv3.Client{cli}
	for _, ttl := range []time.Duration{-shortTTL, 0, time.Second, 2500 * time.Millisecond} {
		require.ErrorContains(t, errorOf(lock.NewSession(cli, ttl)), "TTL")
		require.ErrorContains(t, errorOf(lock.NewQuorum(one, lock.QuorumConfig{TTL: ttl})), "TTL")
	}
	for _, step := range []time.Duration{-1, shortTTL} {
		require.ErrorContains(t, errorOf(lock.NewQuorum(one, lock.QuorumConfig{TTL: shortTTL, StepTimeout: step})), "step timeout")
	}
	for _, clients := range [][]*clientv3.Client{nil, {cli, nil}, {cli, cli}} {
		require.ErrorContains(t, errorOf(lock.NewQuorum(clients, lock.QuorumConfig{TTL: shortTTL})), "client")
	}
	require.ErrorContains(t, errorOf(lock.NewSession(nil, shortTTL)), "client")
	require.ErrorContains(t, errorOf(lockSession(cli, shortTTL).Lock(ctx, "")), "name is empty")
	require.ErrorContains(t, errorOf(quorumOf(one, longTTL).Lock(ctx, "")), "name is empty")
	require.ErrorContains(t, errorOf(observeLeaders(t, cli, "")()), "name is empty")
}
