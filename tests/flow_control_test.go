package tests

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
)

// rawWatch opens a watch with the generated stub, which reads only when asked to.
func rawWatch(t *testing.T, c *etcdtest.Cluster, cli *clientv3.Client, create *pb.WatchCreateRequest) (pb.Watch_WatchClient, *etcdtest.Member) {
	t.Helper()
	stream := must(pb.NewWatchClient(cli.ActiveConnection()).Watch(bounded(t)))
	require.NoError(t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
	return stream, memberOf(t, c, must(stream.Recv()).GetHeader().GetMemberId())
}

// fixedWindow keeps gRPC from growing its buffers, so that little data fills them.
func fixedWindow(c *etcdtest.Cluster) clientv3.Config {
	cfg := configFor(c)
	cfg.DialOptions = []grpc.DialOption{grpc.WithStaticStreamWindowSize(1 << 16)}
	return cfg
}

func TestFragmentsAndPreviousValuesSurviveAMove(t *testing.T) {
	t.Parallel()
	const keys = 40
	c := startCluster(t, etcdtest.Config{Flags: []string{"--max-request-bytes=150000"}})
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
	c := startCluster(t, etcdtest.Config{})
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
			c := startCluster(t, etcdtest.Config{})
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
			require.Equal(t, io.EOF, err, "after %d messages: %v", messages, err)
			require.Greater(t, messages, 1)

			receive := start(bounded(t), cli.ActiveConnection())
			require.NoError(t, receive())
			_, err = breakAndDrain(receive)
			require.Equal(t, codes.Unavailable, status.Code(err), "%v", err)
			require.Equal(t, err, receive(), "the error stays the same")
		})
	}
}
