package tests

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/round"
)

// Where Status is for root alone, a follower may carry the writes. .ci/matrix runs such a release.
func TestHiddenLeader(t *testing.T) {
	t.Parallel()
	t.Run("plain writes in flight end unknown", func(t *testing.T) {
		f, r := freezeWritingFollower(t)
		f.expectOnlyWritesInFlightToFail(t, r, false)
	})
	t.Run("exactly-once writes are settled", func(t *testing.T) {
		f, _ := freezeWritingFollower(t, client.WithExactlyOnceWrites("app/receipts"))
		assert.Empty(t, f.run.Summary(time.Time{}, time.Time{}).Errors)
	})
}

func freezeWritingFollower(t *testing.T, opts ...client.Option) (*faultRun, round.Record) {
	t.Helper()
	c, user := startWithAuth(t, etcdtest.Config{})
	if _, err := connect(t, user).Status(bounded(t), c.Endpoints()[0]); !errors.Is(rpctypes.Error(err), rpctypes.ErrPermissionDenied) {
		require.NoError(t, err)
		t.Skip("this etcd tells any user who leads")
	}
	f := startLoad(t, c, user, opts...)
	carriesWrites := func(m *etcdtest.Member) bool {
		return verdict(f.run.Client(), m).Endpoint == client.Health(f.run.Client()).Writer
	}
	return f, f.play(t, func(context.Context, *etcdtest.Cluster) (writer *etcdtest.Member, err error) {
		eventually(t, "a follower carries the writes", func() bool {
			i := slices.IndexFunc(c.Members(), carriesWrites)
			if i < 0 {
				return false
			}
			writer = c.Members()[i]
			demote(t, c, writer)
			return carriesWrites(writer) // the change of leader may have moved them
		})
		return writer, writer.Freeze()
	}, 500)
}
