package tests

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
)

const appUser, appPassword = etcdtest.CertUser, "password"

// startWithAuth returns a cluster, and a configuration for a user who may touch the keys under "app/".
func startWithAuth(t *testing.T, cfg etcdtest.Config) (*etcdtest.Cluster, clientv3.Config) {
	t.Helper()
	c := startCluster(t, cfg)
	require.NoError(t, c.AddUser(t.Context(), appUser, appPassword, "app/"))
	require.NoError(t, c.EnableAuth(t.Context()))
	user := configFor(c)
	if !cfg.ClientCertAuth {
		user.Username, user.Password = appUser, appPassword
	}
	return c, user
}

// changeAuth outdates every JWT, on every member.
func changeAuth(t *testing.T, c *etcdtest.Cluster, newUser string) {
	t.Helper()
	require.NoError(t, c.AddUser(t.Context(), newUser, appPassword, ""))
	require.NoError(t, c.WaitHealthy(t.Context()))
}

// awaitExpiry waits until a token that is issued now, and left unused, has expired.
// Asking etcd would extend a simple token, so this has to go by the clock.
func awaitExpiry(ttl time.Duration) { time.Sleep(ttl + 1500*time.Millisecond) }

func TestExpiryAndAuthChangesAreInvisible(t *testing.T) {
	t.Parallel()
	const ttl = 2 * time.Second
	for name, cfg := range map[string]etcdtest.Config{
		"simple":      {Flags: []string{"--auth-token-ttl=2"}},
		"JWT":         {JWT: ttl},
		"certificate": {ClientCertAuth: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			reserveFirst(t, quiet)
			c, user := startWithAuth(t, cfg)
			cli, tap := connectTapped(t, user)
			must(cli.Status(bounded(t), c.Endpoints()[0]))
			old, _ := watchOn(t.Context(), t, c, cli, "app/k")
			lease := must(cli.Grant(bounded(t), leaseTTL)).ID
			must(cli.Put(bounded(t), "app/leased", "v", clientv3.WithLease(lease)))
			renewals := must(cli.KeepAlive(t.Context(), lease))
			carriesOn := func() {
				t.Helper()
				fresh, _ := watchOn(t.Context(), t, c, cli, "app/new")
				for range c.Members() {
					require.Len(t, must(cli.Get(bounded(t), "app/leased")).Kvs, 1)
				}
				expectEvents(t, old, write(t, cli, "app/k", 2)...)
				expectEvents(t, fresh, write(t, cli, "app/new", 2)...)
				expectRenewals(t, renewals, 1)
			}
			if !cfg.ClientCertAuth {
				// A probe extends a simple token too, so one wait may not be enough.
				eventually(t, "a token has expired", func() bool {
					awaitExpiry(ttl)
					carriesOn()
					return tap.logins.Load() > 1
				})
			}
			changeAuth(t, c, "other")
			carriesOn()
			for _, m := range c.Members() {
				require.NoError(t, m.Restart(t.Context()))
				require.NoError(t, c.WaitHealthy(t.Context()))
				expectRenewals(t, renewals, 1) // two elections in a row could outlast the TTL
			}
			carriesOn()
		})
	}
}

func TestOneLoginServesAllCallsAndStreams(t *testing.T) {
	t.Parallel()
	c, user := startWithAuth(t, etcdtest.Config{JWT: time.Hour})
	cli, tap := connectTapped(t, user)
	watch, home := watchOn(t.Context(), t, c, cli, "app/k")
	demote(t, c, home)
	must(cli.KeepAliveOnce(bounded(t), must(cli.Grant(bounded(t), 60)).ID))
	require.NoError(t, home.Kill())
	awaitState(t, cli, home, health.Unreachable)
	expectEvents(t, watch, write(t, cli, "app/k", 1)...)
	require.EqualValues(t, 1, tap.logins.Load(), "logins after opening and moving streams")

	changeAuth(t, c, "other")
	var calls sync.WaitGroup
	for i := range 100 {
		calls.Go(func() {
			key := fmt.Sprint("app/", i)
			_, err := cli.Do(bounded(t), []clientv3.Op{clientv3.OpGet(key), clientv3.OpPut(key, "v")}[i%2])
			assert.NoError(t, err)
		})
	}
	calls.Wait()
	require.EqualValues(t, 2, tap.logins.Load(), "logins after an auth change")
}

func TestRefusalsSurfaceAsInClientv3(t *testing.T) {
	t.Parallel()
	for name, cfg := range map[string]etcdtest.Config{"simple": {}, "JWT": {JWT: time.Hour}, "certificate": {ClientCertAuth: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, user := startWithAuth(t, cfg)
			must(c.Admin().RoleGrantPermission(bounded(t), appUser, "lent", "", clientv3.PermissionType(clientv3.PermRead)))
			require.NoError(t, c.WaitHealthy(t.Context()))
			cli, tap := connectTapped(t, user)
			// clientv3 gives up if its watch reaches another member before its token does.
			user.Logger, user.Endpoints = zap.NewNop(), c.Endpoints()[:1]
			stock := must(clientv3.New(user))
			defer stock.Close()
			refusal := expectEnd(t, stock.Watch(t.Context(), "secret"))
			require.ErrorContains(t, refusal, "permission denied")

			kept, home := watchOn(t.Context(), t, c, cli, "app/k")
			revoked, _ := watchOn(t.Context(), t, c, cli, "lent")
			logins := tap.logins.Load()
			_, err := cli.Put(bounded(t), "secret", "v")
			require.Equal(t, rpctypes.ErrPermissionDenied, err)
			require.Equal(t, refusal, expectEnd(t, cli.Watch(t.Context(), "secret")))
			require.Equal(t, logins, tap.logins.Load(), "a refusal is no reason to log in")

			must(c.Admin().RoleRevokePermission(bounded(t), appUser, "lent", ""))
			demote(t, c, home)
			require.NoError(t, c.WaitHealthy(t.Context()))
			require.NoError(t, home.Kill())
			awaitState(t, cli, home, health.Unreachable)
			revisions := write(t, cli, "app/k", 3)
			require.Equal(t, refusal, expectEnd(t, revoked))
			expectEvents(t, kept, revisions...)
		})
	}
}

func TestFailedLoginIsNotHeldAgainstLaterWatches(t *testing.T) {
	t.Parallel()
	c, user := startWithAuth(t, etcdtest.Config{Size: 1})
	cli := connect(t, user)
	running, _ := watchOn(t.Context(), t, c, cli, "app/k")

	must(c.Admin().UserChangePassword(bounded(t), appUser, "changed"))
	_, err := cli.Get(bounded(t), "app/k")
	require.Equal(t, rpctypes.ErrAuthFailed, err)
	require.Equal(t, rpctypes.ErrAuthFailed, expectEnd(t, cli.Watch(t.Context(), "app/k")))
	expectEvents(t, running, write(t, c.Admin(), "app/k", 1)...)

	must(c.Admin().UserChangePassword(bounded(t), appUser, appPassword))
	later, _ := watchOn(t.Context(), t, c, cli, "app/k")
	revisions := write(t, cli, "app/k", 1)
	expectEvents(t, later, revisions...)
	expectEvents(t, running, revisions...)
}

func TestRevocationThatAMemberHasMissedEndsOneWatch(t *testing.T) {
	t.Parallel()
	c, user := startWithAuth(t, etcdtest.Config{ClientCertAuth: true})
	must(c.Admin().RoleGrantPermission(bounded(t), appUser, "lent", "", clientv3.PermissionType(clientv3.PermRead)))
	require.NoError(t, c.WaitHealthy(t.Context()))
	// This stands in for a member that lags: the check of its history runs after the revocation.
	var armed atomic.Bool
	user.DialOptions = []grpc.DialOption{grpc.WithStatsHandler(&laggingCreate{armed: &armed, then: func() {
		_, err := c.Admin().RoleRevokePermission(bounded(t), appUser, "lent", "")
		assert.NoError(t, err)
	}})}
	cli := connect(t, user)
	revoked, home := watchOn(t.Context(), t, c, cli, "lent")
	kept, _ := watchOn(t.Context(), t, c, cli, "app/k")
	expectEvents(t, kept, write(t, cli, "app/k", 3)...)
	armed.Store(true)
	home.ResetConnections()
	require.ErrorContains(t, expectEnd(t, revoked), "permission denied")
	expectEvents(t, kept, write(t, c.Admin(), "app/k", 3)...)
}

// laggingCreate backdates one "created" reply, once armed.
type laggingCreate struct {
	wiretap
	armed *atomic.Bool
	then  func()
}

func (l *laggingCreate) HandleRPC(_ context.Context, s stats.RPCStats) {
	if in, ok := s.(*stats.InPayload); ok {
		if resp, ok := in.Payload.(*pb.WatchResponse); ok && resp.GetCreated() && l.armed.Swap(false) {
			resp.Header.Revision = 1
			l.then()
		}
	}
}

func TestProbesNeedNoPrivilege(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{TLS: true})
	require.NoError(t, errors.Join(c.EnableAuth(t.Context()), c.AddUser(t.Context(), "nobody", "secret", "")))
	cfg := configFor(c)
	cfg.Username, cfg.Password = "nobody", "secret"
	cli := connect(t, cfg)
	victim := must(c.Follower(t.Context()))
	victim.Isolate()
	eventually(t, "the member is out", func() bool {
		_, err := cli.Get(bounded(t), "key")
		require.EqualError(t, err, "etcdserver: permission denied")
		return verdict(cli, victim).State == health.Partitioned
	})
	require.NoError(t, victim.Heal())
	awaitState(t, cli, victim, health.Healthy)
}
