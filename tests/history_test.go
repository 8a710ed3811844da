package tests

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/keepalive"
	"github.com/outrigger/outrigger/retry"
)

func TestMemberThatCaughtUpBySnapshotIsNotTakenForARestore(t *testing.T) {
	t.Parallel()
	if os.Getenv(etcdtest.BinaryEnv)+os.Getenv(etcdtest.ReleaseEnv) != "" {
		t.Skip("older releases keep 5,000 entries")
	}
	c := startCluster(t, etcdtest.Config{Flags: etcdtest.ShortLog()})
	deposed := must(c.Leader(t.Context()))
	deposed.Isolate()
	var successor *etcdtest.Member
	eventually(t, "there is a new leader", func() bool { successor = must(c.Leader(t.Context())); return successor != deposed })
	cli, tap := connectTapped(t, clientv3.Config{Endpoints: []string{successor.Endpoint()}})
	kv := connectStock(t, clientv3.Config{Endpoints: []string{successor.DirectEndpoint()}})
	watch, _ := watchOn(t.Context(), t, c, cli, "k")
	expectEvents(t, watch, write(t, kv, "k", 400)...)
	require.NoError(t, deposed.HealBySnapshot())
	eventually(t, "it has had a snapshot", func() bool { return deposed.Snapshots(t.Context()) > 0 })
	require.NoError(t, c.WaitHealthy(t.Context()))

	creates := tap.watchCreates.Load()
	cli.SetEndpoints(deposed.Endpoint())
	eventually(t, "the watch has moved", func() bool { return tap.watchCreates.Load() > creates })
	t.Log("terms", must(cli.Get(bounded(t), "k")).Header.RaftTerm, must(kv.Get(bounded(t), "k")).Header.RaftTerm)
	expectEvents(t, watch, write(t, kv, "k", 3)...)
}

func TestWatchEndsAfterARestoreThatHasOvertakenIt(t *testing.T) {
	t.Parallel()
	c, user := startWithAuth(t, etcdtest.Config{Size: 1})
	m, cli := c.Members()[0], connect(t, user)
	watch, _ := watchOn(t.Context(), t, c, cli, "app/k")
	require.NoError(t, c.Backup(t.Context()))
	expectEvents(t, watch, write(t, cli, "app/k", 5)...)

	m.Blackhole()
	require.NoError(t, c.Restore(t.Context()))
	require.NoError(t, c.Backup(t.Context())) // one more term
	user.Endpoints = []string{m.DirectEndpoint()}
	direct := connectStock(t, user)
	write(t, direct, "app/other", 30)
	write(t, direct, "app/k", 1)
	require.NoError(t, m.Heal())
	require.ErrorIs(t, expectEnd(t, watch), keepalive.ErrHistoryRewound)
}

func TestWatchesThroughGRPCProxyKeepTheirOwnEvents(t *testing.T) {
	t.Parallel()
	for name, dial := range map[string]func(*testing.T, clientv3.Config) *clientv3.Client{
		"outrigger": func(t *testing.T, cfg clientv3.Config) *clientv3.Client { return connect(t, cfg) },
		"clientv3":  func(t *testing.T, cfg clientv3.Config) *clientv3.Client { return connectStock(t, cfg) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const keys = 20
			c := startCluster(t, etcdtest.Config{Size: 1})
			proxy := must(c.StartGRPCProxy(t.Context()))
			url, reset, err := c.Relay(proxy)
			require.NoError(t, err)
			cli, other := dial(t, clientv3.Config{Endpoints: []string{url}}), connectStock(t, clientv3.Config{Endpoints: []string{proxy}})
			start := func(cli *clientv3.Client, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
				watch := cli.Watch(t.Context(), key, append(opts, clientv3.WithCreatedNotify())...)
				require.True(t, nextReply(t, watch).Created)
				return watch
			}
			var watches []clientv3.WatchChan
			for i := range keys {
				if i%2 == 1 {
					start(other, fmt.Sprint("k", i))
				}
				watches = append(watches, start(cli, fmt.Sprint("k", i)))
			}
			// The proxy answers this one with a header that has the revision asked for.
			start(cli, "k1", clientv3.WithRev(1<<30))
			for range 4 {
				write(t, c.Admin(), "elsewhere", 2)
				for i, watch := range watches {
					revisions := write(t, c.Admin(), fmt.Sprint("k", i), 1)
					expectEvents(t, watch, revisions...)
				}
				reset()
				eventually(t, "the client is back", func() bool { return errorOf(cli.Get(bounded(t), "k")) == nil })
				start(cli, "last") // answered after the others are re-created
			}
		})
	}
}

// On releases before 3.7, the members that did not take the Txn apply it.
func TestTxnWithAFailedReadIsNotCalledUnapplied(t *testing.T) {
	t.Parallel()
	for name, read := range map[string]clientv3.Op{
		"compacted": clientv3.OpGet("app/k", clientv3.WithRev(1)),
		"future":    clientv3.OpGet("app/k", clientv3.WithRev(1<<30)),
		"denied":    clientv3.OpGet("secret"),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, user := startWithAuth(t, etcdtest.Config{})
			cli := connect(t, user)
			must(c.Admin().Compact(bounded(t), write(t, cli, "app/k", 3)[2]))
			ctx, recorder := retry.WithRecorder(bounded(t))
			_, err := cli.Txn(ctx).Then(clientv3.OpPut("app/written", "v"), read).Commit()
			_, stock := connectStock(t, user).Txn(bounded(t)).Then(clientv3.OpPut("app/stock", "v"), read).Commit()
			require.Error(t, err)
			assert.Equal(t, stock, err)
			assert.Equal(t, retry.Unknown, retry.OutcomeOf(err))
			assert.Equal(t, retry.Unknown, recorder.Last().Outcome)
			var applied int64
			for range c.Members() {
				applied += must(cli.Get(bounded(t), "app/written")).Count
			}
			t.Logf("applied on %d of 3 members", applied)
		})
	}
}
