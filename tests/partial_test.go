package tests

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/partial"
)

func dialStock(t *testing.T) partial.Dial {
	return func(cfg clientv3.Config) *clientv3.Client { return connectStock(t, cfg) }
}

func dialOutrigger(t *testing.T) partial.Dial {
	return func(cfg clientv3.Config) *clientv3.Client { return connect(t, cfg) }
}

func TestCallsLeaveAPathThatHoldsTheirKind(t *testing.T) {
	t.Parallel()
	for _, held := range partial.AllHeld() {
		t.Run(held.Name, func(t *testing.T) {
			t.Parallel()
			reserve(t, heavy)
			c := startCluster(t, etcdtest.Config{})
			stock, _, err := held.Run(bounded(t), c, dialStock(t))
			require.NoError(t, err)
			ours, heal, err := held.Run(bounded(t), c, dialOutrigger(t))
			require.NoError(t, err)
			t.Logf("clientv3 failed %d; Outrigger sent %d there: %v", stock.Failed, ours.Sent, ours.Stats)
			assert.Greater(t, stock.Failed, 40)
			assert.Less(t, ours.Failed, stock.Failed)
			if held.Op.IsGet() {
				assert.Zero(t, ours.Failed)
				assert.Less(t, ours.Sent, 30, "of the 50 that are its share")
			}
			require.NoError(t, heal(bounded(t)))
		})
	}
}

func TestWritesLeaveALeaderWhoseLinkLosesPackets(t *testing.T) {
	t.Parallel()
	reserveFirst(t, busy)
	const puts = 400
	stock := must(partial.PacketLoss(t.Context(), startCluster(t, etcdtest.Config{}), dialStock(t)))(puts)
	put := must(partial.PacketLoss(t.Context(), startCluster(t, etcdtest.Config{}), dialOutrigger(t)))
	var failed, onLeader int
	sent := func(puts int) int {
		r := put(puts)
		failed, onLeader = failed+r.Failed, onLeader+r.Sent
		return r.Sent
	}
	// How soon is for the benchmark: a client that is short of CPU gives a member longer.
	eventually(t, "the writes have left the leader", func() bool { return sent(40) == 0 })
	assert.Less(t, sent(puts), stock.Sent/2, "writes that went back to it")
	assert.LessOrEqual(t, failed, onLeader+5, "more failed than can have been in flight")
}

func TestFrozenMemberBehindAProxyThatBalancesEachCall(t *testing.T) {
	t.Parallel()
	reserve(t, busy)
	c := startCluster(t, etcdtest.Config{})
	stock, _, err := partial.FrozenBehindProxy(bounded(t), c, dialStock(t), partial.Deadline, false)
	require.NoError(t, err)
	c = startCluster(t, etcdtest.Config{})
	ours, late, err := partial.FrozenBehindProxy(bounded(t), c, dialOutrigger(t), patience, true)
	require.NoError(t, err)
	t.Logf("clientv3 failed %d; Outrigger's slowest read took %v, and its watch %v", stock.Failed, ours.Slowest, late)
	assert.Greater(t, stock.Failed, 40)
	assert.Empty(t, ours.Errors, "reads that waited for the frozen member")
}

func TestDialThatLandsOnAFrozenMemberIsRaced(t *testing.T) {
	t.Parallel()
	const beforeADialTimesOut = 4500 * time.Millisecond
	stock := must(partial.FrozenFirstDial(t.Context(), startCluster(t, etcdtest.Config{}), dialStock(t), time.Second))
	assert.Error(t, stock.Err, "clientv3")
	atOnce := func(cfg clientv3.Config) *clientv3.Client { return open(t, cfg) }
	assert.NoError(t, must(partial.FrozenFirstDial(t.Context(), startCluster(t, etcdtest.Config{}), atOnce, beforeADialTimesOut)).Err)
}
