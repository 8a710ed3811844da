package tests

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/keepalive"
)

func TestWatchFromNowMovesBeforeItsFirstEvent(t *testing.T) {
	t.Parallel()
	isolate := func(m *etcdtest.Member) error { m.Isolate(); return nil }
	for name, tc := range map[string]struct {
		fault         func(*etcdtest.Member) error
		requireLeader bool
	}{
		"isolated":                 {isolate, false},
		"isolated, require leader": {isolate, true},
		"frozen, require leader":   {(*etcdtest.Member).Freeze, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, etcdtest.Config{})
			cli, ctx := connect(t, configFor(c)), t.Context()
			if tc.requireLeader {
				ctx = clientv3.WithRequireLeader(ctx)
			}
			write(t, cli, "k", 1) // in the past, and so not for this watch
			require.NoError(t, c.WaitHealthy(ctx))
			watch, home := watchOn(ctx, t, c, cli, "k")
			demote(t, c, home)
			kv := leaderKV(t, c)
			require.NoError(t, tc.fault(home))
			expectEvents(t, watch, write(t, kv, "k", 100)...)
		})
	}
}

func TestRequireLeaderWatchEndsWhenNoMemberHasALeader(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cli := connect(t, configFor(c))
	strict, _ := watchOn(clientv3.WithRequireLeader(t.Context()), t, c, cli, "k")
	plain, _ := watchOn(t.Context(), t, c, cli, "k")
	for _, m := range c.Members() {
		m.Isolate()
	}
	require.Equal(t, rpctypes.ErrNoLeader, expectEnd(t, strict))
	require.NoError(t, c.Heal(t.Context()))
	expectEvents(t, plain, write(t, leaderKV(t, c), "k", 3)...)
}

func TestWatcherLearnsThatTheClusterIsGone(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	var lost atomic.Bool
	cli := connect(t, configFor(c), client.WithHooks(client.Hooks{StateChanged: func(s health.Snapshot) { lost.Store(s.Quorum == health.Lost) }}))
	watch, _ := watchOn(t.Context(), t, c, cli, "k")
	for _, m := range c.Members() {
		m.Blackhole()
	}
	missed := write(t, c.Admin(), "k", 10)
	eventually(t, "the hook reports the loss", lost.Load)
	require.NoError(t, c.Heal(t.Context()))
	expectEvents(t, watch, missed...)
	eventually(t, "the hook reports the recovery", func() bool { return !lost.Load() })
}

func TestProgressThenABreakRepeatsNothing(t *testing.T) {
	t.Parallel()
	reserveFirst(t, busy)
	c := startCluster(t, etcdtest.Config{})
	cli := connect(t, configFor(c))
	watch, carrier := watchOn(t.Context(), t, c, cli, "k")
	var seen int64
	for round := range 200 {
		revision := write(t, c.Admin(), "k", 1)[0]
		require.NoError(t, cli.RequestProgress(t.Context()))
		if round%2 == 0 {
			carrier.ResetConnections() // with the event and the progress in flight
		}
		for delivered, confirmed := false, false; !confirmed; {
			resp := nextReply(t, watch)
			require.NoError(t, resp.Err())
			require.GreaterOrEqual(t, resp.Header.GetRevision(), seen)
			seen, carrier = resp.Header.GetRevision(), memberOf(t, c, resp.Header.GetMemberId())
			for _, e := range resp.Events {
				require.False(t, delivered, "a repeated event")
				require.Equal(t, revision, e.Kv.ModRevision)
				delivered = true
				require.NoError(t, cli.RequestProgress(t.Context()))
			}
			confirmed = resp.IsProgressNotify() && seen == revision
			require.True(t, delivered || !confirmed, "progress overtook an event")
		}
		if round%2 == 1 {
			carrier.ResetConnections()
		}
	}
}

func TestProgressIsAnsweredAfterAMoveOnAnIdleCluster(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cli, tap := connectTapped(t, configFor(c))
	watch, home := watchOn(t.Context(), t, c, cli, "k")
	last := write(t, cli, "k", 1)[0]
	expectEvents(t, watch, last)
	require.NoError(t, home.Kill())
	eventually(t, "the watch has moved", func() bool { return tap.watchCreates.Load() > 1 })
	require.NoError(t, cli.RequestProgress(t.Context()))
	resp := nextReply(t, watch)
	require.True(t, resp.IsProgressNotify())
	require.Equal(t, last, resp.Header.GetRevision())
}

func TestCompactionEndsOnlyAWatchThatMissedEvents(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cli, tap := connectTapped(t, configFor(c))
	watch, home := watchOn(t.Context(), t, c, cli, "quiet")
	demote(t, c, home)
	kv := leaderKV(t, c)
	last := write(t, kv, "busy", 10)[9]
	eventually(t, "the cursor is refreshed", func() bool { return tap.progress.Load() == last })
	must(kv.Compact(bounded(t), last, clientv3.WithCompactPhysical()))
	require.NoError(t, home.Kill())
	revision := write(t, kv, "quiet", 1)[0]
	resp := nextReply(t, watch)
	require.NoError(t, resp.Err())
	require.Len(t, resp.Events, 1, "the refresh is not for the caller")
	require.Equal(t, revision, resp.Events[0].Kv.ModRevision)

	for _, m := range c.Members() {
		m.Blackhole()
		m.ResetConnections()
	}
	last = write(t, kv, "quiet", 5)[4]
	must(kv.Compact(bounded(t), last, clientv3.WithCompactPhysical()))
	require.NoError(t, c.WaitHealthy(t.Context()))
	for _, m := range c.Members() {
		require.NoError(t, m.Heal())
	}
	require.Equal(t, rpctypes.ErrCompacted, expectEnd(t, watch))
}

func TestWatchEndsWhenHistoryIsReplaced(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		replace func(*etcdtest.Cluster, context.Context) error
		want    error
	}{
		"same cluster ID":    {(*etcdtest.Cluster).Restore, keepalive.ErrHistoryRewound},
		"another cluster ID": {(*etcdtest.Cluster).Recreate, keepalive.ErrClusterChanged},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, etcdtest.Config{})
			cli := connect(t, configFor(c))
			watch, _ := watchOn(t.Context(), t, c, cli, "k")
			expectEvents(t, watch, write(t, cli, "k", 20)...)
			require.NoError(t, c.Backup(t.Context()))
			expectEvents(t, watch, write(t, cli, "k", 20)...)
			require.NoError(t, tc.replace(c, t.Context()))
			require.ErrorIs(t, expectEnd(t, watch), tc.want)

			require.NoError(t, c.WaitHealthy(t.Context()))
			afresh, _ := watchOn(t.Context(), t, c, cli, "k")
			expectEvents(t, afresh, write(t, cli, "k", 3)...)
		})
	}
}

func TestLaggingMemberIsNotTakenForARestore(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cli, tap := connectTapped(t, configFor(c))
	laggard := must(c.Follower(t.Context()))
	kv := leaderKV(t, c)
	watch, _ := watchOn(t.Context(), t, c, cli, "k")
	laggard.Isolate()
	expectEvents(t, watch, write(t, kv, "k", 20)...)
	creates := tap.watchCreates.Load()
	cli.SetEndpoints(laggard.Endpoint())
	eventually(t, "the watch is on the laggard", func() bool { return tap.watchCreates.Load() > creates })
	later := write(t, kv, "k", 5)
	require.NoError(t, laggard.Heal())
	expectEvents(t, watch, later...)
}
