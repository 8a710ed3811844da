package tests

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/outrigger/outrigger/etcdtest"
)

const leaseTTL = 5

// expectRenewals requires that a lease is renewed n more times. Four take longer than its TTL.
func expectRenewals(t *testing.T, renewals <-chan *clientv3.LeaseKeepAliveResponse, n int) (last *clientv3.LeaseKeepAliveResponse) {
	t.Helper()
	for len(renewals) > 0 {
		<-renewals
	}
	for range n {
		last = <-renewals // clientv3 closes the channel after a TTL without a reply
		require.NotNil(t, last, "the lease was lost")
	}
	return last
}

func TestSessionOutlivesTheMemberThatRenewsIt(t *testing.T) {
	t.Parallel()
	blackhole := func(m *etcdtest.Member) error { m.Blackhole(); return nil }
	for name, tc := range map[string]struct {
		// onFollower hides the leader's endpoint from the client, and hitLeader strikes the leader all the same.
		onFollower, hitLeader bool
		fault                 func(*etcdtest.Member) error
	}{
		"leader blackholed":   {fault: blackhole},
		"follower blackholed": {onFollower: true, fault: blackhole},
		// The leader is never thawed: on waking it may revoke leases, which no client can prevent.
		"leader frozen":                   {fault: (*etcdtest.Member).Freeze},
		"leader frozen behind a follower": {onFollower: true, hitLeader: true, fault: (*etcdtest.Member).Freeze},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			reserveFirst(t, quiet)
			c := startCluster(t, etcdtest.Config{})
			cfg := configFor(c)
			if tc.onFollower {
				cfg = withoutMember(cfg, must(c.Leader(t.Context())))
			}
			cli := connect(t, cfg)
			session := must(concurrency.NewSession(cli, concurrency.WithTTL(leaseTTL)))
			defer session.Orphan()
			must(cli.Put(bounded(t), "k", "v", clientv3.WithLease(session.Lease())))
			renewals := must(cli.KeepAlive(t.Context(), session.Lease()))
			victim := memberOf(t, c, expectRenewals(t, renewals, 1).GetMemberId())
			if tc.hitLeader {
				victim = must(c.Leader(t.Context()))
			}
			second := must(cli.Grant(bounded(t), leaseTTL)).ID
			require.NoError(t, tc.fault(victim))
			must(cli.KeepAlive(t.Context(), second)) // puts a renewal on the stream before any election

			expectRenewals(t, renewals, 4)
			require.Len(t, must(cli.Get(bounded(t), "k")).Kvs, 1)
			select {
			case <-session.Done():
				require.Fail(t, "the session ended")
			default:
			}
		})
	}
}

func TestKeepAliveOnceMoves(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cli := connect(t, configFor(c))
	lease := must(cli.Grant(bounded(t), leaseTTL)).ID
	victim := memberOf(t, c, must(cli.KeepAliveOnce(bounded(t), lease)).GetMemberId())
	victim.Blackhole()
	resp, err := cli.KeepAliveOnce(bounded(t), lease)
	require.NoError(t, err)
	require.EqualValues(t, leaseTTL, resp.TTL)
	require.NotEqual(t, victim.ID(), resp.GetMemberId())
}

func TestSlowReaderOfRenewalsIsNotTakenForASlowMember(t *testing.T) {
	t.Parallel()
	const renewals = 40
	c := startCluster(t, etcdtest.Config{Size: 1})
	cli := connect(t, configFor(c))
	lease := must(cli.Grant(bounded(t), 2)).ID
	stream := must(pb.NewLeaseClient(cli.ActiveConnection()).LeaseKeepAlive(bounded(t)))
	for i := range 1 + renewals {
		require.NoError(t, stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(lease)}))
		if i == 0 {
			must(stream.Recv()) // until the stream is up, renewals of one lease are merged
		}
	}
	// Renewals that were sent again and again would keep the lease alive.
	eventually(t, "the lease expires", func() bool {
		time.Sleep(50 * time.Millisecond)
		return must(cli.TimeToLive(bounded(t), lease)).TTL < 0
	})
	for range renewals {
		require.EqualValues(t, 2, must(stream.Recv()).GetTTL())
	}
	require.EqualValues(t, 1, must(c.Members()[0].Metric(t.Context(), "grpc_server_started_total", "grpc_method=LeaseKeepAlive")), "streams opened")
}
