package client_test

import (
	"context"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/tests/fake"
)

// The client's own traffic excuses a delay. These tests show that it does not hide a fault.

// every starts f at each interval, whether or not the last has returned, until the test ends.
func (r *rig) every(interval time.Duration, f func(context.Context)) {
	var calls sync.WaitGroup
	calls.Go(func() {
		for ; r.Context().Err() == nil; time.Sleep(interval) {
			calls.Go(func() { f(r.Context()) })
		}
	})
	r.Cleanup(calls.Wait)
}

func (r *rig) store(key string, size int) {
	r.Helper()
	_, err := r.cli.Put(r.within(time.Second), key, strings.Repeat("x", size))
	r.must(err)
}

// drainWatch goes around clientv3's watcher, which blocks on a channel from outside the bubble.
func (r *rig) drainWatch(key string) {
	stream, err := pb.NewWatchClient(r.cli.ActiveConnection()).Watch(r.Context())
	r.must(err)
	r.must(stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte(key)}}}))
	go func() {
		for stream.RecvMsg(&pb.WatchResponse{}) == nil {
		}
	}()
}

func TestHungCallsDoNotExcuseEachOther(t *testing.T) {
	for _, usual := range []time.Duration{5 * time.Millisecond, 19 * time.Millisecond, 39 * time.Millisecond} {
		simulate(t, func(r *rig) {
			r.connect()
			r.cluster.SetHook(on(pb.KV_DeleteRange_FullMethodName, holdFor(usual)))
			var failed atomic.Int64
			r.every(20*time.Millisecond, func(ctx context.Context) {
				ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
				defer cancel()
				if _, err := r.cli.Delete(ctx, "p/", clientv3.WithPrefix()); err != nil {
					failed.Add(1)
				}
			})
			time.Sleep(2 * time.Second)
			r.leader.SetFaults(fake.Blackholed)
			time.Sleep(time.Second)
			r.cluster.Elect(r.follower)
			time.Sleep(2 * time.Second)
			assert.True(r, r.state(r.leader).Out(), "deletes take %v", usual)
			time.Sleep(10 * time.Second)
			assert.LessOrEqual(r, failed.Load(), int64(25), "deletes take %v", usual)
		})
	}
}

func TestOtherCallsLargeRepliesDoNotExcuseAHungRead(t *testing.T) {
	for _, size := range []int{5000, 100_000} {
		simulate(t, func(r *rig) {
			r.connect()
			r.store("large", size)
			r.every(7*time.Millisecond, func(ctx context.Context) { _, _ = r.cli.Get(ctx, "large", clientv3.WithSerializable()) })
			time.Sleep(100 * time.Millisecond)
			r.follower.SetFaults(fake.Isolated)
			assert.Less(r, r.read(time.Second), 150*time.Millisecond, "values of %d bytes", size)
		})
	}
}

func TestABusyWatchDoesNotExcuseHungReads(t *testing.T) {
	simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) {
		writer, err := clientv3.New(r.cfg)
		r.must(err)
		r.Cleanup(func() { _ = writer.Close() })
		r.connect()
		r.drainWatch("w")
		r.every(10*time.Millisecond, func(ctx context.Context) { _, _ = writer.Put(ctx, "w", strings.Repeat("x", 300)) })
		time.Sleep(time.Second)
		for _, m := range r.cluster.Members {
			if m.Watches() > 0 {
				m.SetHook(func(ctx context.Context, c fake.Call) (any, error) {
					if c.Method == get || c.Method == fake.Probe {
						return holdFor(time.Hour)(ctx, c)
					}
					return c.Serve()
				})
			}
		}
		assert.Less(r, r.read(2*time.Second), 200*time.Millisecond)
	})
}

func TestADeadConnectionWithNoFreeStreamIsLeft(t *testing.T) {
	const streams = 8
	simulateWith(t, fake.Config{ServerOptions: []grpc.ServerOption{grpc.MaxConcurrentStreams(streams)}}, func(r *rig) {
		r.connect()
		r.store("k", 1)
		r.leader.SetFaults(fake.Blackholed)
		var ended atomic.Int64
		for range streams {
			go func() { _, _ = r.cli.Put(r.Context(), "k", "v"); ended.Add(1) }()
		}
		time.Sleep(time.Second)
		r.cluster.Elect(r.follower)
		time.Sleep(15 * time.Second)
		assert.EqualValues(r, streams, ended.Load(), "%v", client.Health(r.cli))
		assert.True(r, r.state(r.leader).Out())
	})
}

// hundredMegabit is a connection that receives at that rate.
type hundredMegabit struct{ net.Conn }

func (c hundredMegabit) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	time.Sleep(time.Duration(n) * 80 * time.Nanosecond)
	return n, err
}

// asProxy makes the leader the only endpoint, and has it answer reads as two members in turn.
func (r *rig) asProxy(hold *atomic.Bool) {
	r.cfg.Endpoints = r.cfg.Endpoints[:1]
	var turn atomic.Uint64
	r.leader.SetHook(func(ctx context.Context, c fake.Call) (any, error) {
		if c.Method == get && hold.Swap(false) {
			return holdFor(time.Hour)(ctx, c)
		}
		reply, err := c.Serve()
		if read, ok := reply.(*pb.RangeResponse); ok && err == nil {
			read.Header.MemberId = 100 + turn.Add(1)%2
		}
		return reply, err
	})
}

func TestALargeReadIsHedgedThroughAProxy(t *testing.T) {
	simulate(t, func(r *rig) {
		var hold atomic.Bool
		r.asProxy(&hold)
		r.cfg.DialOptions = append(r.cfg.DialOptions, grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			conn, err := r.cluster.Dial(ctx, address)
			return hundredMegabit{conn}, err
		}))
		r.connect()
		r.store("large", 1<<20)
		for i := range 4 {
			hold.Store(i == 3)
			_, err := r.cli.Get(r.within(2*time.Second), "large")
			require.NoError(r, err)
		}
	})
}

// firstStreamStalls stands for a proxy that gave the first watch stream to a member which is
// frozen, or answers at an old revision.
type firstStreamStalls struct {
	pb.UnimplementedWatchServer
	member  *fake.Member
	streams *atomic.Int64
	frozen  *atomic.Bool
}

func (s firstStreamStalls) Watch(stream pb.Watch_WatchServer) error {
	first, revision := s.streams.Add(1) == 1, int64(1000)
	if first {
		revision = 2
	}
	for {
		req, err := stream.Recv()
		if err != nil {
			return err
		}
		create := req.GetCreateRequest()
		if create == nil || first && s.frozen.Load() {
			continue
		}
		reply := &pb.WatchResponse{Header: s.member.Header(revision), Created: true, WatchId: create.GetWatchId()}
		if string(create.GetKey()) == string(create.GetRangeEnd()) {
			reply.Canceled, reply.WatchId, reply.CancelReason = true, -1, "mvcc: watcher range is empty"
		}
		if err := stream.Send(reply); err != nil {
			return err
		}
	}
}

func TestAWatchLeavesAStalledMemberBehindAProxy(t *testing.T) {
	for _, tc := range []struct {
		name     string
		frozen   bool
		readSize int
	}{{"frozen", true, 100}, {"frozen, beside large reads", true, 5000}, {"cut off", false, 100}, {"cut off, with no reads", false, 0}} {
		t.Run(tc.name, func(t *testing.T) {
			var streams atomic.Int64
			var frozen atomic.Bool
			simulateWith(t, fake.Config{Register: func(m *fake.Member, s *grpc.Server) {
				pb.RegisterWatchServer(s, firstStreamStalls{member: m, streams: &streams, frozen: &frozen})
			}}, func(r *rig) {
				writer, err := clientv3.New(r.cfg)
				r.must(err)
				defer writer.Close()
				_, err = writer.Put(r.within(time.Second), "value", strings.Repeat("x", tc.readSize))
				r.must(err)
				r.asProxy(new(atomic.Bool))
				r.connect()
				r.drainWatch("k")
				time.Sleep(5 * time.Second)
				require.EqualValues(r, 1, streams.Load())

				frozen.Store(tc.frozen)
				_, err = writer.Put(r.within(time.Second), "k", "v")
				r.must(err)
				if tc.readSize > 0 {
					r.every(300*time.Millisecond, func(ctx context.Context) { _, _ = r.cli.Get(ctx, "value") })
				}
				time.Sleep(5 * time.Second)
				assert.EqualValues(r, 2, streams.Load())
			})
		})
	}
}

func TestABlockedLoggerDoesNotHoldUpFailover(t *testing.T) {
	simulate(t, func(r *rig) {
		core, logs := observer.New(zap.InfoLevel)
		release := make(chan struct{})
		r.cfg.Logger = zap.New(core, zap.Hooks(func(zapcore.Entry) error {
			client.Health(r.cli)
			<-release
			return nil
		}))
		r.connect()
		r.follower.SetFaults(fake.Blackholed)
		assert.Less(r, r.read(time.Second), 150*time.Millisecond)
		r.follower.SetFaults(0)
		r.read(10 * time.Second)
		close(release)
		time.Sleep(time.Second)
		assert.Equal(r, "etcd member is out", logs.All()[0].Message)
		assert.Equal(r, 1, logs.FilterMessage("etcd member is back").Len())
	})
}
