package tests

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
)

// Where Status is for root alone, a follower may carry the writes. .ci/matrix runs such a release.
func TestHiddenLeader(t *testing.T) {
	t.Parallel()
	t.Run("plain writes in flight end unknown", func(t *testing.T) {
		s := freezeWritingFollower(t)
		expectOnlyUnknownWrites(t, s)
		assert.Less(t, s.Failed, tooManyFailed, "%v", s)
		t.Log(s.Failed, "writes failed")
	})
	t.Run("exactly-once writes are settled", func(t *testing.T) {
		assert.Empty(t, freezeWritingFollower(t, client.WithExactlyOnceWrites("app/receipts")).Errors)
	})
}

func freezeWritingFollower(t *testing.T, opts ...client.Option) load.Summary {
	t.Helper()
	c, user := startWithAuth(t, etcdtest.Config{})
	cli := connect(t, user, opts...)
	if _, err := cli.Status(bounded(t), c.Endpoints()[0]); !errors.Is(rpctypes.Error(err), rpctypes.ErrPermissionDenied) {
		require.NoError(t, err)
		t.Skip("this etcd tells any user who leads")
	}
	run := must(load.Start(t.Context(), cli, load.Config{Prefix: "app/load/"}))
	defer run.Close()
	awaitCalls(t, run, 100)

	var writer *etcdtest.Member
	eventually(t, "a follower carries the writes", func() bool {
		i := slices.IndexFunc(c.Members(), func(m *etcdtest.Member) bool { return carriesWrites(cli, m) })
		if i < 0 {
			return false
		}
		writer = c.Members()[i]
		demote(t, c, writer)
		return carriesWrites(cli, writer) // the change of leader may have moved them
	})
	require.NoError(t, writer.Freeze())
	awaitCalls(t, run, 1000)
	require.NoError(t, c.Heal(t.Context()))
	require.NoError(t, run.Verify(bounded(t), c.Admin(), notApplied))
	return run.Summary(time.Time{}, time.Time{})
}

func carriesWrites(cli *clientv3.Client, m *etcdtest.Member) bool {
	return verdict(cli, m).Endpoint == client.Health(cli).Writer
}
