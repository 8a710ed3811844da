package tests

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/lock"
)

func TestGuardIsNeverJudgedOnAStaleMember(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	stale, kv := must(c.Follower(t.Context())), leaderKV(t, c)
	held := must(lockSession(connectStock(t, clientv3.Config{Endpoints: []string{stale.Endpoint()}}), longTTL).Lock(bounded(t), "l"))
	must(held.Txn(bounded(t)))
	stale.Isolate()
	must(kv.Delete(bounded(t), held.Key()))
	for _, ops := range [][]clientv3.Op{nil, {clientv3.OpGet("k", clientv3.WithSerializable())}} {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		assert.Error(t, errorOf(held.Txn(ctx, ops...)))
		cancel()
	}
}

// stingyLessor answers renewals as a proxy may, with what is left of the lease.
type stingyLessor struct {
	clientv3.Lease
	left int64
}

func (l stingyLessor) KeepAliveOnce(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseKeepAliveResponse, error) {
	resp, err := l.Lease.KeepAliveOnce(ctx, id)
	if err == nil {
		resp.TTL = l.left
	}
	return resp, err
}

// onceLessor fails all renewals but the first, and tells when it has answered that.
type onceLessor struct {
	clientv3.Lease
	answered chan time.Time
}

func (l onceLessor) KeepAliveOnce(ctx context.Context, id clientv3.LeaseID) (*clientv3.LeaseKeepAliveResponse, error) {
	if len(l.answered) > 0 {
		return nil, context.DeadlineExceeded
	}
	defer func() { l.answered <- time.Now() }()
	return l.Lease.KeepAliveOnce(ctx, id)
}

func TestHoldEndsWithinTheTTLThatARenewalGrants(t *testing.T) {
	t.Parallel()
	cfg := startSingle(t)
	cli, lessor := connectStock(t, cfg), onceLessor{answered: make(chan time.Time, 1)}
	lessor.Lease = stingyLessor{cli.Lease, 1}
	cli.Lease = lessor
	held := must(lockSession(cli, 8*time.Second).Lock(bounded(t), "l"))
	eventually(t, "the lease is renewed", func() bool { return len(lessor.answered) > 0 })
	time.Sleep(time.Second) // the TTL itself: a context that is asked looks at the clock
	assert.ErrorIs(t, context.Cause(held.Context()), lock.ErrExpired)

	cli = connectStock(t, cfg)
	cli.Lease = stingyLessor{cli.Lease, 1}
	onMajority := must(quorumOf([]*clientv3.Client{cli}, longTTL).Lock(bounded(t), "q"))
	_ = onMajority.Extend(bounded(t)) // on a slow machine it has run out already
	assert.ErrorIs(t, causeOfEnd(onMajority.Context(), t), lock.ErrExpired)
}

func TestLocksWhoseNamesNestAreSeparate(t *testing.T) {
	onBothClients(t, func(t *testing.T, _ *etcdtest.Member, cli, admin *clientv3.Client) {
		ctx, session, next := bounded(t), lockSession(cli, longTTL), observeLeaders(t, cli, "jobs")
		require.Zero(t, must(next()))
		must(session.Campaign(ctx, "jobs/reindex", "nested"))
		require.Zero(t, must(observeLeaders(t, cli, "jobs")()))
		require.NoError(t, must(session.TryLock(ctx, "other")).Release(ctx))

		first := must(session.Campaign(ctx, "jobs", "first"))
		require.Equal(t, lock.Leader{Key: first.Key(), Value: "first", Token: first.Token()}, must(next()))
		must(session.Lock(ctx, "jobs/0"))
		require.ErrorIs(t, errorOf(session.TryLock(ctx, "jobs")), lock.ErrLocked)
		awaitQueue(t, admin, "jobs", 3)
		waiter := inBackground(ctx, session.Lock, "jobs")
		awaitQueue(t, admin, "jobs", 4)
		must(session.Lock(ctx, "jobs/a/b"))
		must(first.Txn(ctx, clientv3.OpPut("turn", "first")))

		require.NoError(t, first.Resign(ctx))
		second := must(waiter())
		require.Equal(t, second.Key(), must(next()).Key)
		require.NoError(t, second.Release(ctx))
		must(session.TryLock(ctx, "jobs"))
	})
}
