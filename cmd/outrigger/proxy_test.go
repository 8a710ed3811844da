package main

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/checker"
)

func TestCheckerPassesThroughTheProxy(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{Size: 5})
	s := startProxy(t, c, "--auto-sync-interval=500ms")
	seed := uint64(time.Now().Unix())
	report, err := checker.Run(t.Context(), c, checker.Config{
		Seed: seed, Faults: 5, Dir: filepath.Join(os.TempDir(), fmt.Sprint("outrigger-check-", seed)),
		Connect: func() (*clientv3.Client, error) {
			return clientv3.New(clientv3.Config{Endpoints: []string{s.url}, AutoSyncInterval: time.Second, Logger: zap.NewNop()})
		},
	})
	t.Logf("seed %d: %+v", seed, report)
	require.NoError(t, err)
}

func TestNoCallerInheritsAnIdentity(t *testing.T) {
	t.Parallel()
	c, ctx := startCluster(t, etcdtest.Config{Size: 1}), bounded(t)
	require.NoError(t, errors.Join(c.AddUser(ctx, "alice", "pw", "a/"), c.AddUser(ctx, "bob", "pw", "b/"), c.EnableAuth(ctx)))
	s := startProxy(t, c, "--user", etcdtest.RootUser+":"+etcdtest.RootPassword)
	alice, bob, nobody := s.connect(t, "alice", "pw"), s.connect(t, "bob", "pw"), s.connect(t, "", "")

	must(alice.Put(ctx, "a/key", "v"))
	_, err := bob.Get(ctx, "a/key")
	assert.Equal(t, rpctypes.ErrPermissionDenied, err)
	_, err = nobody.Get(ctx, "a/key")
	assert.Equal(t, rpctypes.ErrUserEmpty, err)
	assert.Len(t, (<-alice.Watch(ctx, "a/key", clientv3.WithRev(1))).Events, 1)
	for _, cli := range []*clientv3.Client{bob, nobody} {
		resp := <-cli.Watch(ctx, "a/key", clientv3.WithRev(1))
		assert.Error(t, resp.Err())
	}
}

func TestUnknownWriteIsNotSentAgainByTheCaller(t *testing.T) {
	t.Parallel()
	c, ctx := startCluster(t, etcdtest.Config{Size: 1}), bounded(t)
	cli, member := startProxy(t, c).connect(t, "", ""), c.Members()[0]
	must(cli.Put(ctx, "key", "first"))
	version := func() int64 { return must(c.Admin().Get(ctx, "key")).Kvs[0].Version }
	member.DropReplies()
	failed := make(chan error)
	go func() {
		_, err := cli.Put(ctx, "key", "second")
		failed <- err
	}()
	eventually(t, "the write is committed", func() bool { return version() == 2 })
	member.ResetConnections()
	require.NoError(t, member.Heal())
	require.ErrorContains(t, <-failed, "outcome unknown")
	assert.EqualValues(t, 2, version())
}

func TestProxyKeepsItsCallersAndItsLimits(t *testing.T) {
	t.Parallel()
	c, ctx := startCluster(t, etcdtest.Config{}), bounded(t)
	s := startProxy(t, c, "--max-streams=1", "--max-request-bytes=1000")
	cli := s.connect(t, "", "")

	require.NoError(t, cli.Sync(ctx))
	assert.Equal(t, []string{s.url, s.url, s.url}, cli.Endpoints())
	eventually(t, "Status is the leader's", func() bool {
		st := must(cli.Status(ctx, s.url))
		return st.Leader == st.Header.MemberId
	})
	_, err := cli.Defragment(ctx, s.url)
	require.ErrorContains(t, err, "connect to the member itself")
	_, err = cli.Put(ctx, "key", strings.Repeat("x", 2000))
	require.ErrorContains(t, err, "larger than max")

	<-cli.Watch(ctx, "key", clientv3.WithCreatedNotify())
	_, err = cli.Put(ctx, "key", "v")
	assert.Equal(t, codes.ResourceExhausted, status.Code(err))
	assert.Equal(t, retry.NotApplied, retry.OutcomeOf(err))
	_, page := s.get("/metrics")
	assert.Contains(t, page, `outrigger_quorum{state=`)

	for _, m := range c.Members() {
		require.NoError(t, m.Kill())
	}
	eventually(t, "the proxy is not ready", func() bool { code, _ := s.get("/readyz"); return code == http.StatusServiceUnavailable })
	code, _ := s.get("/livez")
	assert.Equal(t, http.StatusOK, code)
}

func TestDrainFinishesCallsAndEndsWatches(t *testing.T) {
	t.Parallel()
	c, ctx := startCluster(t, etcdtest.Config{Size: 1}), bounded(t)
	s := startProxy(t, c, "--drain-timeout=1h")
	silent := must(net.Dial("tcp", strings.TrimPrefix(s.url, "http://")))
	defer silent.Close()
	cli := s.connect(t, "", "")
	<-cli.Watch(ctx, "key", clientv3.WithCreatedNotify())

	c.Members()[0].DropReplies()
	written, stopped := make(chan error), make(chan error, 1)
	go func() {
		_, err := cli.Put(ctx, "key", "v")
		written <- err
	}()
	eventually(t, "the write is committed", func() bool { return must(c.Admin().Get(ctx, "key")).Count == 1 })
	go func() { stopped <- s.stop() }()
	eventually(t, "the drain has begun", func() bool { _, page := s.get("/readyz"); return strings.Contains(page, "shutting down") })
	require.NoError(t, c.Members()[0].Heal())
	assert.NoError(t, <-written)
	eventually(t, "the proxy has stopped", func() bool { return len(stopped) > 0 })
	assert.NoError(t, <-stopped)
}

func TestWaitersThroughTheProxyAreNotGivenUp(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cli := startProxy(t, c).connect(t, "", "")
	eventually(t, "the proxy knows the leader", func() bool {
		return must(cli.Put(bounded(t), "key", "v")).Header.MemberId == must(c.Leader(t.Context())).ID()
	})
	require.NoError(t, checker.CutOffWaiters(t.Context(), c, cli.ActiveConnection()))
}

func TestATokenInSteadyUseLivesOnEveryMember(t *testing.T) {
	t.Parallel()
	c, ctx := startCluster(t, etcdtest.Config{Flags: []string{"--auth-token-ttl=4"}}), bounded(t)
	require.NoError(t, errors.Join(c.AddUser(ctx, "alice", "pw", "a/"), c.EnableAuth(ctx)))
	cli := startProxy(t, c, "--user", etcdtest.RootUser+":"+etcdtest.RootPassword).connect(t, "", "")
	ctx = metadata.AppendToOutgoingContext(ctx, "token", must(cli.Authenticate(ctx, "alice", "pw")).Token)
	require.NoError(t, c.WaitHealthy(t.Context()))
	for start := time.Now(); time.Since(start) < 6*time.Second; time.Sleep(100 * time.Millisecond) {
		must(cli.Put(ctx, "a/key", "v"))
	}
	for range 6 {
		must(cli.Get(ctx, "a/key"))
	}
}
