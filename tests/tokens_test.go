package tests

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/metadata"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/tests/lockservice"
)

// withBothClients runs a scenario for clientv3 and for Outrigger, each on a cluster of its own.
func withBothClients(t *testing.T, scenario func(t *testing.T, connect func(clientv3.Config) *clientv3.Client)) {
	t.Parallel()
	t.Run("clientv3", func(t *testing.T) {
		t.Parallel()
		scenario(t, func(cfg clientv3.Config) *clientv3.Client { return openStock(t, cfg) })
	})
	t.Run("Outrigger", func(t *testing.T) {
		t.Parallel()
		scenario(t, func(cfg clientv3.Config) *clientv3.Client { return open(t, cfg) })
	})
}

func openStock(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	cfg.Logger = zap.NewNop()
	cli := must(clientv3.New(cfg))
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}

// handled counts the calls of a method that the members have ended with a code.
func handled(t *testing.T, method, code string, members ...*etcdtest.Member) (n int) {
	for _, m := range members {
		n += int(must(m.Metric(t.Context(), "grpc_server_handled_total", "grpc_method="+method, "grpc_code="+code)))
	}
	return n
}

// revokeTokens makes every member refuse the user's tokens, as if they had expired.
func revokeTokens(t *testing.T, c *etcdtest.Cluster) {
	must(c.Admin().UserChangePassword(bounded(t), appUser, appPassword))
	require.NoError(t, c.WaitHealthy(t.Context()))
}

func TestLockAndElectionCallsRenewTheToken(t *testing.T) {
	withBothClients(t, func(t *testing.T, connect func(clientv3.Config) *clientv3.Client) {
		c, user := startWithAuth(t, etcdtest.Config{Size: 1})
		cli := connect(user)
		conn, lease := cli.ActiveConnection(), must(cli.Grant(bounded(t), 60)).ID
		revokeTokens(t, c)
		key := must(lockservice.Lock(bounded(t), conn, "app/lock", lease))
		revokeTokens(t, c)
		require.NoError(t, lockservice.Unlock(bounded(t), conn, key))
		revokeTokens(t, c)
		require.NoError(t, lockservice.Campaign(bounded(t), conn, "app/election", lease))
		revokeTokens(t, c)
		require.NoError(t, observe(bounded(t), conn, "app/election"))
		assert.Len(t, must(cli.Get(bounded(t), "app/", clientv3.WithPrefix())).Kvs, 1)
	})
}

func TestTheClientsLoginOutranksATokenInTheContext(t *testing.T) {
	withBothClients(t, func(t *testing.T, connect func(clientv3.Config) *clientv3.Client) {
		c, user := startWithAuth(t, etcdtest.Config{Size: 1})
		cli := connect(user)
		for _, header := range []string{"token", "authorization"} {
			ctx := metadata.AppendToOutgoingContext(bounded(t), header, "for another service")
			for range 2 {
				revision := must(cli.Put(ctx, "app/k", "v")).Header.Revision
				revokeTokens(t, c)
				watchCtx, cancel := context.WithCancel(metadata.AppendToOutgoingContext(ctx, "stream", fmt.Sprint(revision)))
				expectEvents(t, cli.Watch(watchCtx, "app/k", clientv3.WithRev(revision)), revision)
				cancel()
				revokeTokens(t, c)
			}
		}
		root := must(cli.Authenticate(bounded(t), etcdtest.RootUser, etcdtest.RootPassword)).Token
		asRoot := metadata.AppendToOutgoingContext(bounded(t), "token", root)
		_, err := cli.Put(asRoot, "secret", "v")
		assert.Equal(t, rpctypes.ErrPermissionDenied, err)
		must(connect(configFor(c)).Put(asRoot, "secret", "v"))
	})
}

func TestATokenFromALostHistoryIsReplaced(t *testing.T) {
	t.Parallel()
	c, user := startWithAuth(t, etcdtest.Config{})
	require.NoError(t, c.Backup(t.Context()))
	write(t, leaderAsRoot(t, c), "app/k", 200)
	cli, tap := connectTapped(t, user)
	require.NoError(t, c.Restore(t.Context()))
	assert.Empty(t, must(cli.Get(bounded(t), "app/k")).Kvs)
	write(t, cli, "app/k", 3)
	assert.EqualValues(t, 2, tap.logins.Load())
}

func leaderAsRoot(t *testing.T, c *etcdtest.Cluster) *clientv3.Client {
	return open(t, clientv3.Config{Endpoints: []string{must(c.Leader(t.Context())).DirectEndpoint()}, Username: etcdtest.RootUser, Password: etcdtest.RootPassword})
}

func TestMaintenanceCallsShareTheLoginWhateverTheFirstEndpoint(t *testing.T) {
	t.Parallel()
	c, user := startWithAuth(t, etcdtest.Config{})
	user.Username, user.Password = etcdtest.RootUser, etcdtest.RootPassword
	cli, tap := connectTapped(t, user)
	cutOff := must(c.Follower(t.Context()))
	cutOff.Isolate()
	endpoints := c.Endpoints()
	slices.Reverse(endpoints)
	cli.SetEndpoints(endpoints...)
	for _, endpoint := range endpoints {
		must(cli.Status(bounded(t), endpoint))
	}
	assert.EqualValues(t, 1, tap.logins.Load())
}

func TestWritesFindALeaderThatHasForgottenTheToken(t *testing.T) {
	t.Parallel()
	// A snapshot spares the restart the replay of the login.
	c, user := startWithAuth(t, etcdtest.Config{Flags: []string{"--snapshot-count=10"}})
	cli := connect(t, user)
	write(t, cli, "app/k", 30)
	restarted := must(c.Follower(t.Context()))
	require.NoError(t, errors.Join(restarted.Stop(t.Context()), restarted.Restart(t.Context()), c.WaitHealthy(t.Context())))
	eventually(t, "it has refused the token", func() bool {
		return handled(t, "Status", "Unauthenticated", restarted)+handled(t, "Range", "Unauthenticated", restarted) > 0
	})
	awaitState(t, cli, restarted, health.Healthy)
	write(t, cli, "app/k", 30)
	require.NoError(t, c.MoveLeader(t.Context(), restarted))
	before := handled(t, "Put", "OK", restarted)
	write(t, cli, "app/k", 200)
	assert.Greater(t, handled(t, "Put", "OK", restarted)-before, 190)
}

func TestLoginsSpreadOverTheMembers(t *testing.T) {
	t.Parallel()
	reserve(t, heavy)
	c, user := startWithAuth(t, etcdtest.Config{})
	var clients []*clientv3.Client
	for range 90 {
		clients = append(clients, connect(t, user))
	}
	revokeTokens(t, c)
	before := map[*etcdtest.Member]int{}
	for _, m := range c.Members() {
		before[m] = handled(t, "Authenticate", "OK", m)
	}
	for _, cli := range clients {
		must(cli.Put(bounded(t), "app/k", "v"))
	}
	for _, m := range c.Members() {
		assert.GreaterOrEqual(t, handled(t, "Authenticate", "OK", m)-before[m], 8, "of 90 logins, on %v", m)
	}
}

func TestAWatchersProbesAreNotRefused(t *testing.T) {
	t.Parallel()
	for name, cfg := range map[string]etcdtest.Config{"simple": {Size: 1}, "JWT": {Size: 1, JWT: time.Hour}, "certificate": {Size: 1, ClientCertAuth: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, user := startWithAuth(t, cfg)
			m, cli := c.Members()[0], connect(t, user)
			watchOn(t.Context(), t, c, cli, "app/", clientv3.WithPrefix())
			refused := func() int {
				return handled(t, "Range", "PermissionDenied", m) + handled(t, "Range", "InvalidArgument", m) + handled(t, "Range", "Unauthenticated", m)
			}
			awaitProbes := func(n int) {
				served := handled(t, "Range", "OK", m)
				eventually(t, "probes are served", func() bool { return handled(t, "Range", "OK", m) >= served+n })
			}
			for range 2 {
				awaitProbes(2)
				before := refused()
				awaitProbes(3)
				require.Equal(t, before, refused())
				revokeTokens(t, c)
			}
		})
	}
}

func TestAnUnprivilegedUserWorksBehindGRPCProxy(t *testing.T) {
	withBothClients(t, func(t *testing.T, connect func(clientv3.Config) *clientv3.Client) {
		c, user := startWithAuth(t, etcdtest.Config{Size: 1})
		user.Endpoints = []string{must(c.StartGRPCProxy(t.Context()))}
		cli := connect(user)
		time.Sleep(6 * time.Second) // a write after this long needs a fresh probe
		revisions := write(t, cli, "app/k", 1)
		require.Len(t, must(cli.Get(bounded(t), "app/k")).Kvs, 1)
		revokeTokens(t, c)
		expectEvents(t, cli.Watch(t.Context(), "app/k", clientv3.WithRev(revisions[0])), revisions...)
	})
}

func TestAFixedTokenInSteadyUseLivesOnEveryMember(t *testing.T) {
	withBothClients(t, func(t *testing.T, connect func(clientv3.Config) *clientv3.Client) {
		const ttl = 4 * time.Second
		c, _ := startWithAuth(t, etcdtest.Config{Flags: []string{"--auth-token-ttl=4"}})
		cfg := configFor(c)
		cfg.Token = must(c.Admin().Authenticate(bounded(t), appUser, appPassword)).Token
		require.NoError(t, c.WaitHealthy(t.Context()))
		cli := connect(cfg)
		for start := time.Now(); time.Since(start) < ttl+2*time.Second; time.Sleep(100 * time.Millisecond) {
			must(cli.Put(bounded(t), "app/k", "v"))
		}
		for range 6 {
			must(cli.Get(bounded(t), "app/k"))
		}
	})
}

// Each kind is the first call of a client of its own.
func TestNoKindOfCallHangsOnATokenFromALostHistory(t *testing.T) {
	t.Parallel()
	c, user := startWithAuth(t, etcdtest.Config{})
	user.Username, user.Password = etcdtest.RootUser, etcdtest.RootPassword
	require.NoError(t, c.Backup(t.Context()))
	write(t, leaderAsRoot(t, c), "app/k", 200)
	calls := map[string]func(context.Context, *clientv3.Client) error{
		"Status": func(ctx context.Context, cli *clientv3.Client) error {
			_, err := cli.Status(ctx, c.Endpoints()[0])
			return err
		},
		"serializable Get": func(ctx context.Context, cli *clientv3.Client) error {
			_, err := cli.Get(ctx, "app/k", clientv3.WithSerializable())
			return err
		},
		"Put": func(ctx context.Context, cli *clientv3.Client) error {
			_, err := cli.Put(ctx, "app/k", "v")
			return err
		},
		"Watch": func(ctx context.Context, cli *clientv3.Client) error {
			resp := <-cli.Watch(ctx, "app/k", clientv3.WithCreatedNotify())
			return errors.Join(resp.Err(), ctx.Err())
		},
		"Snapshot": func(ctx context.Context, cli *clientv3.Client) error {
			resp, err := cli.SnapshotWithVersion(ctx)
			if err != nil {
				return err
			}
			return resp.Snapshot.Close()
		},
	}
	clients := map[string]*clientv3.Client{}
	for name := range calls {
		clients[name] = connect(t, user)
	}
	require.NoError(t, c.Restore(t.Context()))
	var running sync.WaitGroup
	for name, call := range calls {
		running.Go(func() { assert.NoError(t, call(bounded(t), clients[name]), name) })
	}
	running.Wait()
}
