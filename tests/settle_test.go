package tests

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/retry"
)

func TestGuardedSwapAfterLoss(t *testing.T) {
	t.Parallel()
	cli := connectLossy(t, startSingle(t))
	swap := func(ctx context.Context, key string, revision int64) (*clientv3.TxnResponse, error) {
		return cli.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", revision)).
			Then(clientv3.OpPut(key, "new")).Else(clientv3.OpGet(key)).Commit()
	}
	require.True(t, must(swap((&loss{request: true}).in(t), "a", write(t, cli, "a", 1)[0])).Succeeded)
	require.EqualValues(t, 2, versionOf(t, cli, "a"))

	revision := write(t, cli, "b", 1)[0]
	_, err := swap(new(loss).in(t), "b", revision)
	require.Equal(t, retry.Unknown, retry.OutcomeOf(err), err)
	require.EqualValues(t, 2, versionOf(t, cli, "b"))
	require.False(t, must(swap(bounded(t), "b", revision)).Succeeded, "a true conflict")

	_, err = swap((&loss{request: true}).in(t), "created", 0)
	require.Equal(t, retry.Unknown, retry.OutcomeOf(err), err)
	require.Zero(t, versionOf(t, cli, "created"), "a create was sent again")
}

func TestLeasesAndCompactionsAfterLoss(t *testing.T) {
	t.Parallel()
	_, user := startWithAuth(t, etcdtest.Config{Size: 1})
	userCli, cli := connectLossy(t, user), connectLossy(t, startSingle(t))
	for _, request := range []bool{false, true} {
		lost := func() context.Context { earnRetry(t, cli); return (&loss{request: request}).in(t) }
		lease := must(cli.Grant(lost(), 100))
		require.EqualValues(t, 100, lease.TTL)
		require.Equal(t, []clientv3.LeaseStatus{{ID: lease.ID}}, must(cli.Leases(bounded(t))).Leases)

		revision := must(cli.Put(bounded(t), "k", "v", clientv3.WithLease(lease.ID))).Header.Revision
		require.Equal(t, revision+1, must(cli.Revoke(lost(), lease.ID)).Header.Revision)
		_, err := cli.Revoke(bounded(t), lease.ID)
		require.ErrorIs(t, err, rpctypes.ErrLeaseNotFound)

		require.Equal(t, revision+1, must(cli.Compact(lost(), revision)).Header.Revision)
		_, err = cli.Compact(bounded(t), revision)
		require.ErrorIs(t, err, rpctypes.ErrCompacted)

		must(userCli.Revoke(lost(), must(userCli.Grant(lost(), 100)).ID))
	}

	revoked := &loss{meanwhile: func() { must(cli.Revoke(bounded(t), 7)) }}
	_, err := pb.NewLeaseClient(cli.ActiveConnection()).LeaseGrant(revoked.in(t), &pb.LeaseGrantRequest{ID: 7, TTL: 100})
	require.Equal(t, retry.Unknown, retry.OutcomeOf(err), err)
	require.Empty(t, must(cli.Leases(bounded(t))).Leases, "a lease with the caller's own ID was granted twice")
}
