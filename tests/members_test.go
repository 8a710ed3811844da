package tests

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/load"
)

// servedBy makes n reads and counts them by the member that answered.
func servedBy(tb testing.TB, cli *clientv3.Client, n int, opts ...clientv3.OpOption) map[uint64]int {
	tb.Helper()
	counts := map[uint64]int{}
	for range n {
		resp, err := cli.Get(bounded(tb), "key", opts...)
		require.NoError(tb, err)
		counts[resp.Header.MemberId]++
	}
	return counts
}

func TestTrafficLeavesASickMemberAndReturns(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		name    string
		afflict func(*etcdtest.Member)
		state   health.State
	}{
		{"isolated", (*etcdtest.Member).Isolate, health.Partitioned},
		{"blackholed", (*etcdtest.Member).Blackhole, health.Silent},
		{"paused", func(m *etcdtest.Member) { _ = m.Freeze() }, health.Silent},
		{"delayed", func(m *etcdtest.Member) { m.Delay(400 * time.Millisecond) }, health.Slow},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			reserve(t, busy)
			c := startCluster(t, etcdtest.Config{})
			cli := connect(t, configFor(c))
			run := must(load.Start(t.Context(), cli, load.Config{Gets: 50, Swaps: -1, Deadline: 2 * time.Second}))
			defer run.Close()
			victim := must(c.Follower(t.Context()))

			tc.afflict(victim)
			awaitState(t, cli, victim, tc.state)
			ctx, recorder := retry.WithRecorder(bounded(t))
			for range 30 {
				must(cli.Get(ctx, "key", clientv3.WithSerializable()))
				for _, attempt := range recorder.Last().Attempts {
					assert.NotContains(t, victim.Endpoint(), attempt.Endpoint)
				}
			}

			require.NoError(t, victim.Heal())
			eventually(t, "the member serves again", func() bool { return servedBy(t, cli, 3)[victim.ID()] > 0 })
			run.Stop()
			assert.Empty(t, run.Summary(time.Time{}, time.Time{}).Errors)
		})
	}
}

func TestWritesFollowTheLeader(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cli := connect(t, configFor(c))
	for _, leader := range c.Members() {
		require.NoError(t, c.MoveLeader(t.Context(), leader))
		must(cli.Put(bounded(t), "key", "brings the news"))
		eventually(t, "the leader is known", func() bool { return client.Health(cli).Leader == leader.ID() })
		direct := 0
		for range 100 {
			if must(cli.Put(bounded(t), "key", "v")).Header.MemberId == leader.ID() {
				direct++
			}
		}
		assert.Greater(t, direct, 95)
	}
}

func TestReadsOutliveADefragmentation(t *testing.T) {
	t.Parallel()
	reserve(t, flatOut)
	c := startCluster(t, etcdtest.Config{})
	cli := connect(t, configFor(c))
	for i := range 30 {
		must(cli.Put(bounded(t), fmt.Sprint("ballast/", i), strings.Repeat("x", 1<<20)))
	}
	run := must(load.Start(t.Context(), cli, load.Config{}))
	defer run.Close()
	for _, m := range c.Members() {
		must(cli.Defragment(bounded(t), m.Endpoint()))
	}
	require.NoError(t, run.Verify(bounded(t), c.Admin(), load.NotApplied))
	assert.Empty(t, run.Summary(time.Time{}, time.Time{}).Errors)
}

func TestReadOnlyTxnsSurviveTheLeadersDeath(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cli := connect(t, configFor(c))
	term := client.Health(cli).Term
	var readers sync.WaitGroup
	for range 8 {
		readers.Go(func() {
			for ctx := bounded(t); ; {
				resp, err := cli.Txn(ctx).If(clientv3.Compare(clientv3.Version("a"), "=", 0)).Then(clientv3.OpGet("a"), clientv3.OpGet("b")).Commit()
				if !assert.NoError(t, err) || resp.Header.RaftTerm > term {
					return
				}
			}
		})
	}
	require.NoError(t, must(c.Leader(t.Context())).Kill())
	readers.Wait()
}

// onPut learns where each Put is going, once its member is picked and before its request is sent.
type onPut struct {
	wiretap
	sending func(address string)
}

func (o *onPut) HandleRPC(_ context.Context, s stats.RPCStats) {
	if header, ok := s.(*stats.OutHeader); ok && header.FullMethod == pb.KV_Put_FullMethodName {
		o.sending(header.RemoteAddr.String())
	}
}

func TestLostReplyIsReportedUnknownAndNotReplayed(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	must(c.Admin().Put(bounded(t), "key", "first"))
	version := func() int64 { return must(c.Admin().Get(bounded(t), "key")).Kvs[0].Version }
	var taker atomic.Pointer[etcdtest.Member]
	cfg := configFor(c)
	cfg.DialOptions = []grpc.DialOption{grpc.WithStatsHandler(&onPut{sending: func(address string) {
		m := c.Members()[slices.Index(hostPorts(c.Members()...), address)]
		if taker.CompareAndSwap(nil, m) {
			m.DropReplies()
		}
	}})}
	cli := connect(t, cfg)

	failed := make(chan error)
	go func() { failed <- errorOf(cli.Put(bounded(t), "key", "second")) }()
	eventually(t, "the write is committed", func() bool { return version() == 2 })
	taker.Load().ResetConnections()
	require.NoError(t, taker.Load().Heal())

	err := <-failed
	require.ErrorContains(t, err, "outcome unknown")
	assert.Equal(t, retry.Unknown, retry.OutcomeOf(err))
	assert.EqualValues(t, 2, version())
}

func TestLearnerIsUsedOnlyOncePromoted(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	learner := must(c.AddMember(t.Context(), true))
	cli := connect(t, configFor(c))
	require.Equal(t, health.Learner, verdict(cli, learner).State)

	ctx, recorder := retry.WithRecorder(bounded(t))
	for range 12 {
		lease := must(cli.Grant(ctx, 60))
		assert.Len(t, recorder.Last().Attempts, 1)
		assert.NotEqual(t, learner.ID(), must(cli.KeepAliveOnce(ctx, lease.ID)).MemberId)
		assert.NotEqual(t, learner.ID(), must(cli.Put(ctx, "key", "v")).Header.MemberId)
		watcher := clientv3.NewWatcher(cli)
		created := <-watcher.Watch(ctx, "key", clientv3.WithCreatedNotify())
		assert.True(t, created.Created)
		assert.NotEqual(t, learner.ID(), created.Header.MemberId)
		_ = watcher.Close()
	}
	require.NoError(t, c.Promote(t.Context(), learner))
	eventually(t, "the new voter serves", func() bool { return servedBy(t, cli, 1)[learner.ID()] > 0 })
}

func TestClusterWithoutQuorumEjectsNobody(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cli := connect(t, configFor(c))
	must(cli.Put(bounded(t), "key", "before"))
	for _, m := range c.Members() {
		m.Isolate()
	}
	_, err := cli.Get(clientv3.WithRequireLeader(bounded(t)), "key")
	require.EqualError(t, err, "etcdserver: no leader")
	for _, m := range client.Health(cli).Members {
		assert.Equal(t, health.Suspect, m.State)
		assert.Contains(t, m.Reason, "no quorum")
	}
	assert.Len(t, servedBy(t, cli, 9, clientv3.WithSerializable()), 3)

	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	ctx, recorder := retry.WithRecorder(ctx)
	_, err = cli.Put(ctx, "key", "held")
	require.Equal(t, context.DeadlineExceeded, err)
	assert.Equal(t, retry.NotApplied, recorder.Last().Outcome)

	require.NoError(t, c.Heal(t.Context()))
	assert.Equal(t, "before", string(must(cli.Get(bounded(t), "key")).Kvs[0].Value))
}
