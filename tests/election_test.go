package tests

import (
	"context"
	"iter"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/lock"
)

func observeLeaders(t *testing.T, cli *clientv3.Client, name string) func() (lock.Leader, error) {
	next, stop := iter.Pull2(lock.Observe(bounded(t), cli, name))
	t.Cleanup(stop)
	return func() (lock.Leader, error) {
		leader, err, ok := next()
		require.True(t, ok)
		return leader, err
	}
}

func campaign(t *testing.T, cli *clientv3.Client, value string) func() (lock.Leadership, error) {
	return inBackground(bounded(t), func(ctx context.Context, name string) (lock.Leadership, error) {
		return lockSession(cli, longTTL).Campaign(ctx, name, value)
	}, "e")
}

func TestCandidateWhoseLeaseDiesNeverLeads(t *testing.T) {
	onBothClients(t, func(t *testing.T, _ *etcdtest.Member, cli, admin *clientv3.Client) {
		for _, resignAtOnce := range []bool{false, true} {
			leader := must(campaign(t, cli, "a")())
			candidate := campaign(t, cli, "b")
			awaitQueue(t, admin, "e", 2)
			must(admin.Revoke(bounded(t), clientv3.LeaseID(queueOf(t, admin, "e")[1].Lease)))
			if resignAtOnce {
				require.NoError(t, leader.Resign(bounded(t)))
			}
			require.ErrorIs(t, errorOf(candidate()), lock.ErrLost)
			require.NoError(t, leader.Resign(bounded(t)))
			require.Empty(t, queueOf(t, admin, "e"))
		}
	})
}

func TestObserveFollowsCampaignsAndProclamations(t *testing.T) {
	onBothClients(t, func(t *testing.T, _ *etcdtest.Member, cli, admin *clientv3.Client) {
		ctx, next := bounded(t), observeLeaders(t, cli, "e")
		require.Zero(t, must(next()))
		first := must(campaign(t, cli, "a")())
		require.Equal(t, lock.Leader{Key: first.Key(), Value: "a", Token: first.Token()}, must(next()))
		candidate := campaign(t, cli, "b")
		awaitQueue(t, admin, "e", 2)
		require.NoError(t, first.Proclaim(ctx, "a2"))
		require.Equal(t, lock.Leader{Key: first.Key(), Value: "a2", Token: first.Token()}, must(next()))
		require.NotZero(t, queueOf(t, admin, "e")[0].Lease)

		require.NoError(t, first.Resign(ctx))
		second := must(candidate())
		require.ErrorIs(t, first.Proclaim(ctx, "a3"), lock.ErrLost)
		require.Equal(t, lock.Leader{Key: second.Key(), Value: "b", Token: second.Token()}, must(next()))
		require.NoError(t, second.Resign(ctx))
		require.Zero(t, must(next()))

		_ = cli.Close() // it reports its own cancellation
		require.ErrorIs(t, errorOf(next()), lock.ErrClosed)
		require.NoError(t, ctx.Err(), "it ended only with its context")
	})
}

func TestCampaignTakesTurnsWithConcurrencyElection(t *testing.T) {
	onBothClients(t, func(t *testing.T, _ *etcdtest.Member, cli, admin *clientv3.Client) {
		ctx := bounded(t)
		theirs := concurrency.NewElection(must(concurrency.NewSession(cli)), "e")
		first := must(campaign(t, cli, "first")())
		second := inBackground(ctx, func(ctx context.Context, value string) (string, error) {
			err := theirs.Campaign(ctx, value)
			return string(queueOf(t, admin, "e")[0].Value), err
		}, "second")
		awaitQueue(t, admin, "e", 2)
		third := campaign(t, cli, "third")
		awaitQueue(t, admin, "e", 3)
		require.Equal(t, "first", string(must(theirs.Leader(ctx)).Kvs[0].Value))

		require.NoError(t, first.Resign(ctx))
		require.Equal(t, "second", must(second()))
		require.Equal(t, "second", must(observeLeaders(t, cli, "e")()).Value)
		require.NoError(t, theirs.Resign(ctx))
		require.Equal(t, must(third()).Key(), string(must(theirs.Leader(ctx)).Kvs[0].Key))
	})
}
