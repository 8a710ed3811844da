package tests

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"go.uber.org/zap"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
)

func TestDialServesLockAndElectionStubsThroughAFault(t *testing.T) {
	t.Parallel()
	c, user := startWithAuth(t, etcdtest.Config{})
	user.Logger = zap.NewNop()
	conn := must(client.Dial(user))
	defer func() { _ = conn.Close() }()
	ctx := bounded(t)
	kv, locks, elections := pb.NewKVClient(conn), v3lockpb.NewLockClient(conn), v3electionpb.NewElectionClient(conn)
	grant := func() int64 { return must(pb.NewLeaseClient(conn).LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: 60})).ID }
	lock, election := []byte("app/lock"), []byte("app/election")
	first, second := grant(), grant()
	held := must(locks.Lock(ctx, &v3lockpb.LockRequest{Name: lock, Lease: first}))
	leader := must(elections.Campaign(ctx, &v3electionpb.CampaignRequest{Name: election, Lease: first, Value: []byte("one")})).Leader

	require.NoError(t, must(c.Leader(ctx)).Freeze())
	for range c.Members() {
		assert.Equal(t, "one", string(must(elections.Leader(ctx, &v3electionpb.LeaderRequest{Name: election})).Kv.Value))
	}
	observed := must(elections.Observe(ctx, &v3electionpb.LeaderRequest{Name: election}))
	assert.Equal(t, "one", string(must(observed.Recv()).Kv.Value))
	must(elections.Proclaim(ctx, &v3electionpb.ProclaimRequest{Leader: leader, Value: []byte("two")}))
	assert.Equal(t, "two", string(must(observed.Recv()).Kv.Value))
	must(elections.Resign(ctx, &v3electionpb.ResignRequest{Leader: leader}))

	acquired := make(chan error, 1)
	go func() {
		_, err := locks.Lock(ctx, &v3lockpb.LockRequest{Name: lock, Lease: second})
		acquired <- err
	}()
	eventually(t, "the second waits", func() bool {
		return must(kv.Range(ctx, &pb.RangeRequest{Key: lock, RangeEnd: []byte("app/locl")})).Count == 2
	})
	require.Empty(t, acquired)
	must(locks.Unlock(ctx, &v3lockpb.UnlockRequest{Key: held.Key}))
	require.NoError(t, <-acquired)

	require.NoError(t, conn.Close())
	_, err := observed.Recv()
	require.Error(t, err)
	assert.NoError(t, ctx.Err(), "the stream outlived its connection")
}

func TestExamplesRun(t *testing.T) {
	t.Parallel()
	prints := map[string]string{
		"kubernetes": "stored: true", "stubs": "holding /outrigger-example/lock/",
		"parts": "read at revision", "policy": "read from member",
	}
	dir := t.TempDir()
	build := []string{"build", "-ldflags=-s -w", "-o", dir}
	for name := range prints {
		build = append(build, module+"examples/"+name)
	}
	out, err := exec.CommandContext(t.Context(), "go", build...).CombinedOutput()
	require.NoError(t, err, "%s", out)
	endpoints := strings.Join(startCluster(t, etcdtest.Config{}).Endpoints(), ",")
	for name, want := range prints {
		out, err := exec.CommandContext(bounded(t), filepath.Join(dir, name), "-endpoints", endpoints).CombinedOutput()
		require.NoError(t, err, "%s: %s", name, out)
		assert.Contains(t, string(out), want)
	}
}
