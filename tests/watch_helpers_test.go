package tests

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"

	"github.com/outrigger/outrigger/etcdtest"
)

// wiretap sees what passes between the client and etcd, below the layer that moves streams.
type wiretap struct {
	logins, watchCreates, watchEvents atomic.Int64
	// progress is the revision of the latest progress reply.
	progress atomic.Int64
}

func (*wiretap) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (*wiretap) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*wiretap) HandleConn(context.Context, stats.ConnStats)                       {}

func (w *wiretap) HandleRPC(_ context.Context, s stats.RPCStats) {
	in, ok := s.(*stats.InPayload)
	if !ok {
		return
	}
	switch m := in.Payload.(type) {
	case *pb.AuthenticateResponse:
		w.logins.Add(1)
	case *pb.WatchResponse:
		w.watchEvents.Add(int64(len(m.GetEvents())))
		if m.GetCreated() {
			w.watchCreates.Add(1)
		} else if m.GetWatchId() == clientv3.InvalidWatchID {
			w.progress.Store(m.GetHeader().GetRevision())
		}
	}
}

func connectTapped(t *testing.T, cfg clientv3.Config) (*clientv3.Client, *wiretap) {
	t.Helper()
	tap := &wiretap{}
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithStatsHandler(tap))
	return connect(t, cfg), tap
}

func memberOf(t testing.TB, c *etcdtest.Cluster, id uint64) *etcdtest.Member {
	t.Helper()
	for _, m := range c.Members() {
		if m.ID() == id {
			return m
		}
	}
	require.FailNow(t, "no member has this ID", "%x", id)
	return nil
}

// watchOn starts a watch, and returns it with the member that carries it.
func watchOn(ctx context.Context, t testing.TB, c *etcdtest.Cluster, cli *clientv3.Client, key string, opts ...clientv3.OpOption) (clientv3.WatchChan, *etcdtest.Member) {
	t.Helper()
	watch := cli.Watch(ctx, key, append(opts, clientv3.WithCreatedNotify())...)
	created := nextReply(t, watch)
	require.NoError(t, created.Err())
	require.True(t, created.Created)
	return watch, memberOf(t, c, created.Header.GetMemberId())
}

func nextReply(t testing.TB, watch clientv3.WatchChan) (resp clientv3.WatchResponse) {
	t.Helper()
	select {
	case resp, open := <-watch:
		require.True(t, open, "the watch closed without an error")
		return resp
	case <-bounded(t).Done():
		require.FailNow(t, "the watch is silent")
		return resp
	}
}

// expectEvents requires that the watch's next events have exactly these revisions.
func expectEvents(t testing.TB, watch clientv3.WatchChan, revisions ...int64) {
	t.Helper()
	var got []int64
	for len(got) < len(revisions) {
		resp := nextReply(t, watch)
		require.NoError(t, resp.Err())
		require.False(t, resp.Created, "a second created reply")
		for _, e := range resp.Events {
			got = append(got, e.Kv.ModRevision)
		}
	}
	require.Equal(t, revisions, got)
}

// expectEnd requires that the watch gives one error and closes.
func expectEnd(t *testing.T, watch clientv3.WatchChan) error {
	t.Helper()
	resp := nextReply(t, watch)
	require.Error(t, resp.Err())
	require.Empty(t, resp.Events)
	_, open := <-watch
	require.False(t, open, "a reply after the error")
	return resp.Err()
}

// write puts a key n times, and returns the revisions.
func write(t testing.TB, kv clientv3.KV, key string, n int) (revisions []int64) {
	t.Helper()
	for i := range n {
		resp, err := kv.Put(bounded(t), key, fmt.Sprint(i))
		require.NoError(t, err)
		revisions = append(revisions, resp.Header.GetRevision())
	}
	return revisions
}

// demote makes sure that m follows, so that its failure costs no write.
func demote(t testing.TB, c *etcdtest.Cluster, m *etcdtest.Member) {
	t.Helper()
	if must(c.Leader(t.Context())) == m {
		require.NoError(t, c.MoveLeader(t.Context(), must(c.Follower(t.Context()))))
	}
}

// leaderKV writes to the present leader alone, past the faults of the client link.
func leaderKV(t testing.TB, c *etcdtest.Cluster) clientv3.KV {
	t.Helper()
	return open(t, clientv3.Config{Endpoints: []string{must(c.Leader(t.Context())).DirectEndpoint()}})
}
