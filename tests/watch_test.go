package tests

import (
	"context"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/cluster"
	"github.com/outrigger/outrigger/keepalive"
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

func memberOf(t *testing.T, c *cluster.Cluster, id uint64) *cluster.Member {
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
func watchOn(ctx context.Context, t *testing.T, c *cluster.Cluster, cli *clientv3.Client, key string, opts ...clientv3.OpOption) (clientv3.WatchChan, *cluster.Member) {
	t.Helper()
	watch := cli.Watch(ctx, key, append(opts, clientv3.WithCreatedNotify())...)
	created := nextReply(t, watch)
	require.NoError(t, created.Err())
	require.True(t, created.Created)
	return watch, memberOf(t, c, created.Header.GetMemberId())
}

func nextReply(t *testing.T, watch clientv3.WatchChan) (resp clientv3.WatchResponse) {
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
func expectEvents(t *testing.T, watch clientv3.WatchChan, revisions ...int64) {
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
func write(t *testing.T, kv clientv3.KV, key string, n int) (revisions []int64) {
	t.Helper()
	for i := range n {
		resp, err := kv.Put(bounded(t), key, fmt.Sprint(i))
		require.NoError(t, err)
		revisions = append(revisions, resp.Header.GetRevision())
	}
	return revisions
}

// demote makes sure that m follows, so that its failure costs no write.
func demote(t *testing.T, c *cluster.Cluster, m *cluster.Member) {
	t.Helper()
	if must(c.Leader(t.Context())) == m {
		require.NoError(t, c.MoveLeader(t.Context(), must(c.Follower(t.Context()))))
	}
}

// leaderKV writes to the present leader alone, past the faults of the client link.
func leaderKV(t *testing.T, c *cluster.Cluster) clientv3.KV {
	t.Helper()
	return open(t, clientv3.Config{Endpoints: []string{must(c.Leader(t.Context())).DirectEndpoint()}})
}

func TestWatchFromNowMovesBeforeItsFirstEvent(t *testing.T) {
	t.Parallel()
	isolate := func(m *cluster.Member) error { m.Isolate(); return nil }
	for name, tc := range map[string]struct {
		fault         func(*cluster.Member) error
		requireLeader bool
	}{
		"isolated":                 {isolate, false},
		"isolated, require leader": {isolate, true},
		"frozen, require leader":   {(*cluster.Member).Freeze, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, cluster.Config{})
			cli, ctx := connect(t, configFor(c)), t.Context()
			if tc.requireLeader {
				ctx = clientv3.WithRequireLeader(ctx)
			}
			write(t, cli, "k", 1) // in the past, and so not for this watch
			require.NoError(t, c.WaitHealthy(ctx))
			watch, home := watchOn(ctx, t, c, cli, "k")
			demote(t, c, home)
			kv := leaderKV(t, c)
			require.NoError(t, tc.fault(home))
			expectEvents(t, watch, write(t, kv, "k", 100)...)
		})
	}
}

func TestRequireLeaderWatchEndsWhenNoMemberHasALeader(t *testing.T) {
	t.Parallel()
	c := startCluster(t, cluster.Config{})
	cli := connect(t, configFor(c))
	strict, _ := watchOn(clientv3.WithRequireLeader(t.Context()), t, c, cli, "k")
	plain, _ := watchOn(t.Context(), t, c, cli, "k")
	for _, m := range c.Members() {
		m.Isolate()
	}
	require.Equal(t, rpctypes.ErrNoLeader, expectEnd(t, strict))
	require.NoError(t, c.Heal(t.Context()))
	expectEvents(t, plain, write(t, leaderKV(t, c), "k", 3)...)
}

func TestWatcherLearnsThatTheClusterIsGone(t *testing.T) {
	t.Parallel()
	c := startCluster(t, cluster.Config{})
	var lost atomic.Bool
	cli := connect(t, configFor(c), client.WithHooks(client.Hooks{StateChanged: func(s health.Snapshot) { lost.Store(s.Quorum == health.Lost) }}))
	watch, _ := watchOn(t.Context(), t, c, cli, "k")
	for _, m := range c.Members() {
		m.Blackhole()
	}
	missed := write(t, c.Admin(), "k", 10)
	eventually(t, "the hook reports the loss", lost.Load)
	require.NoError(t, c.Heal(t.Context()))
	expectEvents(t, watch, missed...)
	eventually(t, "the hook reports the recovery", func() bool { return !lost.Load() })
}

func TestProgressThenABreakRepeatsNothing(t *testing.T) {
	t.Parallel()
	c := startCluster(t, cluster.Config{})
	cli := connect(t, configFor(c))
	watch, carrier := watchOn(t.Context(), t, c, cli, "k")
	var seen int64
	for round := range 200 {
		revision := write(t, c.Admin(), "k", 1)[0]
		require.NoError(t, cli.RequestProgress(t.Context()))
		if round%2 == 0 {
			carrier.ResetConnections() // with the event and the progress in flight
		}
		for delivered, confirmed := false, false; !confirmed; {
			resp := nextReply(t, watch)
			require.NoError(t, resp.Err())
			require.GreaterOrEqual(t, resp.Header.GetRevision(), seen)
			seen, carrier = resp.Header.GetRevision(), memberOf(t, c, resp.Header.GetMemberId())
			for _, e := range resp.Events {
				require.False(t, delivered, "a repeated event")
				require.Equal(t, revision, e.Kv.ModRevision)
				delivered = true
				require.NoError(t, cli.RequestProgress(t.Context()))
			}
			confirmed = resp.IsProgressNotify() && seen == revision
			require.True(t, delivered || !confirmed, "progress overtook an event")
		}
		if round%2 == 1 {
			carrier.ResetConnections()
		}
	}
}

func TestProgressIsAnsweredAfterAMoveOnAnIdleCluster(t *testing.T) {
	t.Parallel()
	c := startCluster(t, cluster.Config{})
	cli, tap := connectTapped(t, configFor(c))
	watch, home := watchOn(t.Context(), t, c, cli, "k")
	last := write(t, cli, "k", 1)[0]
	expectEvents(t, watch, last)
	require.NoError(t, home.Kill())
	eventually(t, "the watch has moved", func() bool { return tap.watchCreates.Load() > 1 })
	require.NoError(t, cli.RequestProgress(t.Context()))
	resp := nextReply(t, watch)
	require.True(t, resp.IsProgressNotify())
	require.Equal(t, last, resp.Header.GetRevision())
}

func TestCompactionEndsOnlyAWatchThatMissedEvents(t *testing.T) {
	t.Parallel()
	c := startCluster(t, cluster.Config{})
	cli, tap := connectTapped(t, configFor(c))
	watch, home := watchOn(t.Context(), t, c, cli, "quiet")
	demote(t, c, home)
	kv := leaderKV(t, c)
	last := write(t, kv, "busy", 10)[9]
	eventually(t, "the cursor is refreshed", func() bool { return tap.progress.Load() == last })
	must(kv.Compact(bounded(t), last, clientv3.WithCompactPhysical()))
	require.NoError(t, home.Kill())
	revision := write(t, kv, "quiet", 1)[0]
	resp := nextReply(t, watch)
	require.NoError(t, resp.Err())
	require.Len(t, resp.Events, 1, "the refresh is not for the caller")
	require.Equal(t, revision, resp.Events[0].Kv.ModRevision)

	for _, m := range c.Members() {
		m.Blackhole()
		m.ResetConnections()
	}
	last = write(t, kv, "quiet", 5)[4]
	must(kv.Compact(bounded(t), last, clientv3.WithCompactPhysical()))
	require.NoError(t, c.WaitHealthy(t.Context()))
	for _, m := range c.Members() {
		require.NoError(t, m.Heal())
	}
	require.Equal(t, rpctypes.ErrCompacted, expectEnd(t, watch))
}

func TestWatchEndsWhenHistoryIsReplaced(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		replace func(*cluster.Cluster, context.Context) error
		want    error
	}{
		"same cluster ID":    {(*cluster.Cluster).Restore, keepalive.ErrHistoryRewound},
		"another cluster ID": {(*cluster.Cluster).Recreate, keepalive.ErrClusterChanged},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, cluster.Config{})
			cli := connect(t, configFor(c))
			watch, _ := watchOn(t.Context(), t, c, cli, "k")
			expectEvents(t, watch, write(t, cli, "k", 20)...)
			require.NoError(t, c.Backup(t.Context()))
			expectEvents(t, watch, write(t, cli, "k", 20)...)
			require.NoError(t, tc.replace(c, t.Context()))
			require.ErrorIs(t, expectEnd(t, watch), tc.want)

			require.NoError(t, c.WaitHealthy(t.Context()))
			afresh, _ := watchOn(t.Context(), t, c, cli, "k")
			expectEvents(t, afresh, write(t, cli, "k", 3)...)
		})
	}
}

func TestLaggingMemberIsNotTakenForARestore(t *testing.T) {
	t.Parallel()
	c := startCluster(t, cluster.Config{})
	cli, tap := connectTapped(t, configFor(c))
	laggard := must(c.Follower(t.Context()))
	kv := leaderKV(t, c)
	watch, _ := watchOn(t.Context(), t, c, cli, "k")
	laggard.Isolate()
	expectEvents(t, watch, write(t, kv, "k", 20)...)
	creates := tap.watchCreates.Load()
	cli.SetEndpoints(laggard.Endpoint())
	eventually(t, "the watch is on the laggard", func() bool { return tap.watchCreates.Load() > creates })
	later := write(t, kv, "k", 5)
	require.NoError(t, laggard.Heal())
	expectEvents(t, watch, later...)
}

// rawWatch opens a watch with the generated stub, which reads only when asked to.
func rawWatch(t *testing.T, c *cluster.Cluster, cli *clientv3.Client, create *pb.WatchCreateRequest) (pb.Watch_WatchClient, *cluster.Member) {
	t.Helper()
	stream := must(pb.NewWatchClient(cli.ActiveConnection()).Watch(bounded(t)))
	require.NoError(t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
	return stream, memberOf(t, c, must(stream.Recv()).GetHeader().GetMemberId())
}

// fixedWindow keeps gRPC from growing its buffers, so that little data fills them.
func fixedWindow(c *cluster.Cluster) clientv3.Config {
	cfg := configFor(c)
	cfg.DialOptions = []grpc.DialOption{grpc.WithStaticStreamWindowSize(1 << 16)}
	return cfg
}

func TestFragmentsAndPreviousValuesSurviveAMove(t *testing.T) {
	t.Parallel()
	const keys = 40
	c := startCluster(t, cluster.Config{Flags: []string{"--max-request-bytes=150000"}})
	cli, tap := connectTapped(t, fixedWindow(c))
	value := strings.Repeat("v", 100_000)
	for i := range keys {
		must(cli.Put(bounded(t), fmt.Sprintf("k%02d", i), value))
	}
	require.NoError(t, c.WaitHealthy(t.Context()))
	stream, home := rawWatch(t, c, cli, &pb.WatchCreateRequest{Key: []byte("k"), RangeEnd: []byte("l"), Fragment: true, PrevKv: true})
	home.Delay(patience / 3000) // with the small window, the fragments trickle in
	must(c.Admin().Delete(bounded(t), "k", clientv3.WithPrefix()))
	eventually(t, "a fragment has arrived", func() bool { return tap.watchEvents.Load() > 0 })
	require.NoError(t, home.Kill())

	pieces, events := 0, 0
	for more := true; more; pieces++ {
		resp := must(stream.Recv())
		for _, e := range resp.GetEvents() {
			require.Equal(t, fmt.Sprintf("k%02d", events), string(e.GetKv().GetKey()))
			require.Len(t, e.GetPrevKv().GetValue(), len(value))
			events++
		}
		more = resp.GetFragment()
	}
	require.Equal(t, keys, events)
	require.Greater(t, pieces, 1)
}

func TestSlowConsumerPushesBack(t *testing.T) {
	t.Parallel()
	const writes = 100
	c := startCluster(t, cluster.Config{})
	cli, tap := connectTapped(t, fixedWindow(c))
	stream, home := rawWatch(t, c, cli, &pb.WatchCreateRequest{Key: []byte("k")})
	witness := c.Admin().Watch(t.Context(), "k", clientv3.WithRev(1))
	var revisions []int64
	for range writes {
		revisions = append(revisions, must(cli.Put(bounded(t), "k", strings.Repeat("v", 20_000))).Header.GetRevision())
	}
	expectEvents(t, witness, revisions...)
	require.Less(t, tap.watchEvents.Load(), int64(writes/2), "events taken off the wire for a caller that reads none")

	taken := tap.watchEvents.Load()
	require.NoError(t, home.Kill())
	awaitState(t, cli, home, health.Unreachable)
	must(cli.Get(bounded(t), "k"))
	require.Equal(t, taken, tap.watchEvents.Load(), "a move adds to the backlog")
	var got []int64
	for len(got) < writes {
		for _, e := range must(stream.Recv()).GetEvents() {
			got = append(got, e.GetKv().GetModRevision())
		}
	}
	require.Equal(t, revisions, got)
}

func TestTransfersFailOverOnlyBeforeTheirFirstMessage(t *testing.T) {
	t.Parallel()
	// Each opens a transfer, and returns a function that receives one message.
	for name, start := range map[string]func(context.Context, *grpc.ClientConn) func() error{
		"Snapshot": func(ctx context.Context, cc *grpc.ClientConn) func() error {
			stream := must(pb.NewMaintenanceClient(cc).Snapshot(ctx, &pb.SnapshotRequest{}))
			return func() error { _, err := stream.Recv(); return err }
		},
		"RangeStream": func(ctx context.Context, cc *grpc.ClientConn) func() error {
			stream := must(pb.NewKVClient(cc).RangeStream(ctx, &pb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l")}))
			return func() error { _, err := stream.Recv(); return err }
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, cluster.Config{})
			cli := connect(t, fixedWindow(c))
			for i := range 30 {
				must(cli.Put(bounded(t), fmt.Sprint("k", i), strings.Repeat("v", 50_000)))
			}
			breakAndDrain := func(receive func() error) (messages int, err error) {
				for _, m := range c.Members() {
					m.ResetConnections()
					require.NoError(t, m.Heal())
				}
				for err = receive(); err == nil; err = receive() {
					messages++
				}
				return messages, err
			}
			for _, m := range c.Members() {
				m.DropReplies()
			}
			messages, err := breakAndDrain(start(bounded(t), cli.ActiveConnection()))
			require.Equal(t, io.EOF, err)
			require.Greater(t, messages, 1)

			receive := start(bounded(t), cli.ActiveConnection())
			require.NoError(t, receive())
			_, err = breakAndDrain(receive)
			require.Equal(t, codes.Unavailable, status.Code(err), "%v", err)
			require.Equal(t, err, receive(), "the error stays the same")
		})
	}
}
