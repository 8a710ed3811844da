package tests

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
)

func TestMonotonicReadsNeverMissAWrite(t *testing.T) {
	t.Parallel()
	reserve(t, flatOut)
	c := startCluster(t, etcdtest.Config{})
	cli, ordinary := connect(t, configFor(c), client.WithMonotonicReads()), connect(t, configFor(c))
	must(c.Follower(t.Context())).Isolate()
	var missed int
	for range 300 {
		written := must(cli.Put(bounded(t), "k", "v")).Header.Revision
		got := must(cli.Get(bounded(t), "k", clientv3.WithSerializable()))
		require.Len(t, got.Kvs, 1)
		require.Equal(t, written, got.Kvs[0].ModRevision)
		require.Len(t, must(cli.Get(bounded(t), "k", clientv3.WithSerializable(), clientv3.WithRev(written))).Kvs, 1)
		txn := must(cli.Txn(bounded(t)).If(clientv3.Compare(clientv3.ModRevision("k"), "=", written)).Commit())
		require.True(t, txn.Succeeded)
		require.Empty(t, txn.Responses)
		if must(ordinary.Get(bounded(t), "k", clientv3.WithSerializable())).Header.Revision < written {
			missed++
		}
	}
	assert.Positive(t, missed, "the fault makes no read stale")
	t.Logf("without the option, %d of 300 reads were stale", missed)
}

func TestWritesFollowTheLeaderAndReadsStayNear(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	near, far := c.Members()[0], c.Members()[1:]
	for _, m := range far {
		m.Delay(20 * time.Millisecond)
	}
	cli := connect(t, configFor(c), client.WithPolicy(balancer.LeastLatency()))
	const calls = 50
	share := func(m *etcdtest.Member, call func() uint64) (served int) {
		for range calls {
			if call() == m.ID() {
				served++
			}
		}
		t.Logf("%s served %d of %d", m.Name, served, calls)
		return served * 100 / calls
	}
	put := func() uint64 { return must(cli.Put(bounded(t), "k", "v")).Header.MemberId }
	get := func() uint64 { return must(cli.Get(bounded(t), "k")).Header.MemberId }
	for _, leader := range []*etcdtest.Member{near, far[0]} {
		require.NoError(t, c.MoveLeader(t.Context(), leader))
		eventually(t, "writes reach the new leader", func() bool { return put() == leader.ID() })
		assert.Greater(t, share(leader, put), 95)
		assert.Greater(t, share(near, get), 50)
	}
	require.NoError(t, near.Freeze())
	assert.Zero(t, share(near, get))
}

func TestPinnedHoldsOneConnectionThroughAFailure(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cli := open(t, configFor(c), client.WithPolicy(balancer.Pinned()))
	renewals := must(cli.KeepAlive(t.Context(), must(cli.Grant(bounded(t), 10)).ID))
	events := cli.Watch(bounded(t), "k", clientv3.WithCreatedNotify())
	<-events
	settle := func() (pinned *etcdtest.Member) {
		eventually(t, "one connection is left", func() bool {
			var held int
			for _, m := range c.Members() {
				if n, _ := m.Connections(); n > 0 && m.Running() {
					held, pinned = held+n, m
				}
			}
			// The first of several dials is one connection too, but not yet the client's choice.
			undecided := slices.ContainsFunc(c.Members(), func(m *etcdtest.Member) bool {
				return m != pinned && verdict(cli, m).State != health.Standby
			})
			return held == 1 && !undecided && must(cli.Get(bounded(t), "k")).Header.MemberId == pinned.ID()
		})
		return pinned
	}
	require.NoError(t, settle().Kill())
	next := settle()
	written := must(cli.Put(bounded(t), "k", "v")).Header.Revision
	got := (<-events).Events
	require.Len(t, got, 1)
	assert.Equal(t, written, got[0].Kv.ModRevision)
	eventually(t, "the lease is renewed on the new member", func() bool {
		renewal := <-renewals
		require.NotNil(t, renewal)
		return renewal.MemberId == next.ID()
	})
}
