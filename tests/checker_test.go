package tests

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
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
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/tests/checker"
	"github.com/outrigger/outrigger/tests/clock"
	"github.com/outrigger/outrigger/tests/lockservice"
)

var (
	longRun     = flag.Duration("long", 0, "run the checker for this long, over all configurations")
	checkerOnly = flag.String("only", "", "keep a long run to the configurations whose names start with this")
	checkerSeed = flag.Uint64("seed", 0, "the checker's first seed; random if 0")
)

type configuration struct {
	name string
	opts []client.Option
	// proxied clients know only etcd's gRPC proxy.
	proxied bool
	// batched clients batch reads and writes, and have the callers for it.
	batched bool
}

// configurations lists what the checker runs over. A short run takes the first five.
func configurations() []configuration {
	exactlyOnce := client.WithExactlyOnceWrites("receipts")
	return []configuration{
		{name: "default"},
		{name: "exactly-once", opts: []client.Option{exactlyOnce}},
		// The proxy itself can send a plain write twice.
		{name: "grpc-proxy", opts: []client.Option{exactlyOnce}, proxied: true},
		{name: "batched", batched: true},
		{name: "batched-exactly-once", opts: []client.Option{exactlyOnce}, batched: true},
		{name: "shared-health", opts: []client.Option{client.WithSharedHealth(new(health.Group))}},
		{name: "round-robin", opts: []client.Option{client.WithPolicy(balancer.RoundRobin())}},
		{name: "leader-only", opts: []client.Option{client.WithPolicy(balancer.LeaderOnly())}},
		{name: "least-latency", opts: []client.Option{client.WithPolicy(balancer.LeastLatency())}},
		{name: "pinned", opts: []client.Option{client.WithPolicy(balancer.Pinned())}},
		{name: "exactly-once-round-robin", opts: []client.Option{exactlyOnce, client.WithPolicy(balancer.RoundRobin())}},
	}
}

func checkerConfig(c *etcdtest.Cluster) clientv3.Config {
	return clientv3.Config{Endpoints: c.Endpoints(), AutoSyncInterval: 500 * time.Millisecond, Logger: zap.NewNop()}
}

func checkRound(t *testing.T, cfg configuration, run checker.Config) {
	reserveFirst(t, heavy)
	members := etcdtest.Config{Size: 5}
	if os.Getenv(etcdtest.BinaryEnv)+os.Getenv(etcdtest.ReleaseEnv) == "" {
		members.Flags = etcdtest.ShortLog()
	}
	if run.Clock != "" {
		members = must(clock.ForMembers(t.Context(), members, run.Clock))
	}
	c := startCluster(t, members)
	run.Dir = filepath.Join(os.TempDir(), fmt.Sprint("outrigger-check-", run.Seed))
	run.Connect = func() (*clientv3.Client, error) { return client.New(checkerConfig(c), cfg.opts...) }
	if cfg.batched {
		var share batchShare
		defer func() {
			t.Logf("%d of %d requests held several operations", share.several.Load(), share.requests.Load())
		}()
		run.Crowd, run.Connect = 16, func() (*clientv3.Client, error) {
			counted := checkerConfig(c)
			counted.DialOptions = []grpc.DialOption{grpc.WithStatsHandler(&share)}
			return client.New(counted, append(cfg.opts, client.WithReadBatching(), client.WithWriteBatching())...)
		}
	}
	if cfg.proxied {
		url, reset, err := c.Relay(must(c.StartGRPCProxy(t.Context())))
		require.NoError(t, err)
		run.ResetProxy = reset
		run.Connect = func() (*clientv3.Client, error) {
			return client.New(clientv3.Config{Endpoints: []string{url}, Logger: zap.NewNop()}, cfg.opts...)
		}
	}
	report, err := checker.Run(t.Context(), c, run)
	t.Logf("seed %d: %+v", run.Seed, report)
	require.NoError(t, err)
}

var crowdKey = regexp.MustCompile(checker.CrowdName + `\d+`)

// batchShare counts the key-value requests that are sent, and those with several of the crowd's operations.
type batchShare struct {
	wiretap
	requests, several atomic.Int64
}

func (b *batchShare) HandleRPC(_ context.Context, s stats.RPCStats) {
	out, ok := s.(*stats.OutPayload)
	if !ok {
		return
	}
	switch out.Payload.(type) {
	case *pb.RangeRequest, *pb.PutRequest, *pb.DeleteRangeRequest:
		b.requests.Add(1)
	case *pb.TxnRequest:
		b.requests.Add(1)
		keys := crowdKey.FindAllString(string(must(proto.Marshal(out.Payload.(proto.Message)))), 3)
		if len(slices.Compact(keys)) > 1 {
			b.several.Add(1)
		}
	}
}

func TestHistoriesKeepEveryGuarantee(t *testing.T) {
	t.Parallel()
	seed := *checkerSeed
	if seed == 0 {
		seed = uint64(rand.Uint32())
	}
	all := configurations()
	if *longRun == 0 {
		for i, cfg := range all[:5] {
			t.Run(cfg.name, func(t *testing.T) {
				t.Parallel()
				checkRound(t, cfg, checker.Config{Seed: seed + uint64(i), Faults: 4})
			})
		}
		return
	}
	all = slices.DeleteFunc(all, func(cfg configuration) bool { return !strings.HasPrefix(cfg.name, *checkerOnly) })
	require.NotEmpty(t, all)
	var clockFile string
	if clock.Skewable() {
		clockFile = filepath.Join(t.TempDir(), "clock")
		require.NoError(t, errors.Join(clock.Set(clockFile, clock.Skew{}), clock.Follow(clockFile)))
	}
	for round, end := 0, time.Now().Add(*longRun); time.Now().Before(end); round++ {
		cfg := all[round%len(all)]
		t.Run(cfg.name, func(t *testing.T) {
			checkRound(t, cfg, checker.Config{Seed: seed + uint64(round), Faults: 10, Clock: clockFile})
		})
	}
}

func TestCheckerCatchesBrokenClients(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		interceptor grpc.UnaryClientInterceptor
		watchSlip   int64
		want        error
	}{
		"re-sends writes blindly":    {interceptor: resendBlindly, want: checker.ErrAppliedTwice},
		"serves stale reads":         {interceptor: cacheReads(), want: checker.ErrNotLinearizable},
		"resumes a watch one late":   {watchSlip: 1, want: checker.ErrWatch},
		"resumes a watch one early":  {watchSlip: -1, want: checker.ErrWatch},
		"gives up on waiting locks":  {interceptor: abandonLocks, want: checker.ErrLock},
		"calls lost writes refusals": {interceptor: denyLostWrites, want: checker.ErrDenied},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			reserve(t, busy)
			c, dir := startCluster(t, etcdtest.Config{}), t.TempDir()
			_, err := checker.Run(t.Context(), c, checker.Config{
				Seed: 1, Faults: 2, Only: checker.LostReplies, Dir: dir,
				Connect: func() (*clientv3.Client, error) {
					cfg := checkerConfig(c)
					cfg.DialOptions = []grpc.DialOption{grpc.WithUnaryInterceptor(tc.interceptor)}
					cli, err := client.New(cfg)
					if err == nil && tc.watchSlip != 0 {
						cli.Watcher = slippingWatcher{cli.Watcher, tc.watchSlip}
					}
					return cli, err
				},
			})
			require.ErrorIs(t, err, tc.want)
			assert.ErrorContains(t, err, "seed 1")
			assert.FileExists(t, filepath.Join(dir, "history.json"))
			if tc.want == checker.ErrNotLinearizable {
				assert.NotEmpty(t, must(filepath.Glob(filepath.Join(dir, "*.html"))))
			}
		})
	}
}

func resendBlindly(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if invoker(ctx, method, req, reply, cc, opts...) == nil {
		return nil
	}
	return invoker(ctx, method, req, reply, cc, opts...)
}

func denyLostWrites(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if invoker(ctx, method, req, reply, cc, opts...) == nil {
		return nil
	}
	return rpctypes.ErrGRPCNoLeader
}

func abandonLocks(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if method == lockservice.LockMethod && rand.IntN(2) == 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		defer time.AfterFunc(time.Millisecond, cancel).Stop()
	}
	return invoker(ctx, method, req, reply, cc, opts...)
}

// cacheReads answers a Range with the reply to the same one before it.
func cacheReads() grpc.UnaryClientInterceptor {
	var cache sync.Map
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		err := invoker(ctx, method, req, reply, cc, opts...)
		if r, ok := req.(*pb.RangeRequest); ok && err == nil {
			resp := reply.(*pb.RangeResponse)
			if earlier, ok := cache.Swap(string(r.Key), proto.CloneOf(resp)); ok {
				resp.Kvs = earlier.(*pb.RangeResponse).Kvs
			}
		}
		return err
	}
}

// slippingWatcher resumes its watch every few replies, at a revision that is off by slip.
type slippingWatcher struct {
	clientv3.Watcher
	slip int64
}

func (w slippingWatcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	out := make(chan clientv3.WatchResponse)
	go func() {
		defer close(out)
		for ctx.Err() == nil {
			stretch, cancel := context.WithCancel(ctx)
			replies := 0
			for resp := range w.Watcher.Watch(stretch, key, opts...) {
				select {
				case out <- resp:
				case <-ctx.Done():
				}
				replies++
				if replies > 20 && len(resp.Events) > 0 {
					opts = []clientv3.OpOption{clientv3.WithPrefix(), clientv3.WithRev(resp.Events[len(resp.Events)-1].Kv.ModRevision + 1 + w.slip)}
					break
				}
			}
			cancel()
		}
	}()
	return out
}
