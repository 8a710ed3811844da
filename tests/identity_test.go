package tests

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/keepalive"
)

func loggedConfig(c *etcdtest.Cluster) (clientv3.Config, *observer.ObservedLogs) {
	core, logs := observer.New(zap.InfoLevel)
	cfg := configFor(c)
	cfg.Logger = zap.New(core)
	return cfg, logs
}

func TestWipedMemberGetsNoCallAndIsNamed(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cfg, logs := loggedConfig(c)
	cli := connect(t, cfg)
	stop := keepReading(t, cli)
	wiped := must(c.Follower(t.Context()))
	require.NoError(t, wiped.Wipe(t.Context()))
	awaitState(t, cli, wiped, health.Foreign)
	late := open(t, configFor(c))
	awaitState(t, late, wiped, health.Foreign)

	for _, cli := range []*clientv3.Client{cli, late} {
		write(t, cli, "k", 10)
		for range 20 {
			assert.Len(t, must(cli.Get(bounded(t), "steady", clientv3.WithSerializable())).Kvs, 1)
		}
	}
	stop()
	status := must(cli.Status(bounded(t), wiped.Endpoint()))
	assert.EqualValues(t, 1, status.Header.Revision, "a write reached the wiped member")
	assert.Equal(t, status.Header.ClusterId, verdict(cli, wiped).ClusterID)
	assert.Contains(t, verdict(cli, wiped).Reason, "answers for cluster")
	assert.Equal(t, 1, logs.FilterField(zap.String("endpoint", hostPorts(wiped)[0])).FilterField(zap.Stringer("state", health.Foreign)).Len())
}

func TestNewClusterIDIsFollowedUnlessPinned(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cfg, logs := loggedConfig(c)
	cli := connect(t, cfg)
	old := client.Health(cli).ClusterID
	pinned := connect(t, configFor(c), client.WithClusterID(old))
	watch, _ := watchOn(t.Context(), t, c, cli, "k")
	expectEvents(t, watch, write(t, pinned, "k", 3)...)

	require.NoError(t, c.Recreate(t.Context()))
	require.ErrorIs(t, expectEnd(t, watch), keepalive.ErrClusterChanged)
	fresh := must(cli.Put(bounded(t), "k", "v")).Header.ClusterId
	assert.NotEqual(t, old, fresh)
	assert.Equal(t, fresh, client.Health(cli).ClusterID)
	assert.Equal(t, 1, logs.FilterMessageSnippet("another etcd cluster").Len())

	for _, m := range c.Members() {
		awaitState(t, pinned, m, health.Foreign)
	}
	assert.Equal(t, old, client.Health(pinned).ClusterID)
}
