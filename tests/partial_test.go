package tests

import (
	"context"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/etcdtest"
)

// tally is how a series of calls went.
type tally struct {
	failed    int
	durations []time.Duration
}

func (c tally) percentile(p int) time.Duration {
	return slices.Sorted(slices.Values(c.durations))[(len(c.durations)-1)*p/100]
}

// paced starts n calls at a steady rate, each with the given deadline.
func paced(tb testing.TB, n, perSecond int, deadline time.Duration, call func(context.Context) error) func() tally {
	result := tally{durations: make([]time.Duration, n)}
	var failed atomic.Int64
	var calls sync.WaitGroup
	calls.Go(func() {
		ticker := time.NewTicker(time.Second / time.Duration(perSecond))
		defer ticker.Stop()
		for i := range n {
			<-ticker.C
			calls.Go(func() {
				ctx, cancel := context.WithTimeout(tb.Context(), deadline)
				defer cancel()
				start := time.Now()
				if call(ctx) != nil {
					failed.Add(1)
				}
				result.durations[i] = time.Since(start)
			})
		}
	})
	return func() tally {
		calls.Wait()
		result.failed = int(failed.Load())
		return result
	}
}

func getter(cli *clientv3.Client, key string, opts ...clientv3.OpOption) func(context.Context) error {
	return func(ctx context.Context) error { return errorOf(cli.Get(ctx, key, opts...)) }
}

func putter(cli *clientv3.Client, size int) func(context.Context) error {
	return func(ctx context.Context) error { return errorOf(cli.Put(ctx, "written", strings.Repeat("v", size))) }
}

// heldCalls are paths to the leader that pass some calls and not others.
type heldCalls struct {
	name string
	held func(etcdtest.Message) bool
	// call makes one of those that are held, beside small writes that pass.
	call   func(*clientv3.Client) func(context.Context) error
	writes bool
}

func allHeldCalls() []heldCalls {
	const large = 100_000
	linearizable := func(m etcdtest.Message) bool {
		r := &pb.RangeRequest{}
		return m.Method == pb.KV_Range_FullMethodName && !m.Reply && proto.Unmarshal(m.Data, r) == nil && !r.GetSerializable()
	}
	largeReply := func(m etcdtest.Message) bool { return m.Reply && len(m.Data) >= large }
	type call = func(context.Context) error
	return []heldCalls{
		{"linearizable reads", linearizable, func(cli *clientv3.Client) call { return getter(cli, "small") }, false},
		{"large values", largeReply, func(cli *clientv3.Client) call { return getter(cli, "large") }, false},
		{"large ranges", largeReply, func(cli *clientv3.Client) call { return getter(cli, "l", clientv3.WithPrefix()) }, false},
		{"deletes", func(m etcdtest.Message) bool { return m.Method == pb.KV_DeleteRange_FullMethodName }, func(cli *clientv3.Client) call {
			return func(ctx context.Context) error { return errorOf(cli.Delete(ctx, "deleted")) }
		}, true},
		{"large puts", func(m etcdtest.Message) bool { return !m.Reply && len(m.Data) >= large }, func(cli *clientv3.Client) call { return putter(cli, large) }, true},
	}
}

// run returns how 150 such calls went, and how many of them were sent down the path.
func (h heldCalls) run(tb testing.TB, dial func(clientv3.Config) *clientv3.Client) (result tally, held int, heal func()) {
	c := startCluster(tb, etcdtest.Config{})
	leader := must(c.Leader(tb.Context()))
	path := must(c.StartCallProxy(leader))
	cfg := withoutMember(configFor(c), leader)
	cfg.Endpoints = append(cfg.Endpoints, path.Endpoint)
	cli := dial(cfg)
	require.NoError(tb, errorOf(cli.Put(bounded(tb), "large", strings.Repeat("v", 100_000))))
	for range 30 {
		require.NoError(tb, h.call(cli)(bounded(tb)))
	}

	var count atomic.Int64
	var healed atomic.Bool
	path.Hold(func(m etcdtest.Message) bool {
		if h.held(m) && !strings.Contains(string(m.Data), "outrigger-probe") {
			count.Add(1)
		}
		return h.held(m) && !healed.Load()
	})
	writes := paced(tb, 400, 200, patience, putter(cli, 10))
	result = paced(tb, 150, 75, 2*time.Second, h.call(cli))()
	assert.Zero(tb, writes().failed, "writes that the path passes")
	return result, int(count.Load()), func() {
		healed.Store(true)
		before := count.Load()
		eventually(tb, "the path is used again", func() bool {
			require.NoError(tb, h.call(cli)(bounded(tb)))
			return count.Load() > before+3
		})
	}
}

func TestCallsLeaveAPathThatHoldsTheirKind(t *testing.T) {
	t.Parallel()
	for _, h := range allHeldCalls() {
		t.Run(h.name, func(t *testing.T) {
			t.Parallel()
			stock, _, _ := h.run(t, func(cfg clientv3.Config) *clientv3.Client { return connectStock(t, cfg) })
			ours, held, heal := h.run(t, func(cfg clientv3.Config) *clientv3.Client { return connect(t, cfg) })
			t.Logf("clientv3 failed %d; Outrigger sent %d there and failed %d, slowest %v", stock.failed, held, ours.failed, ours.percentile(100))
			assert.Greater(t, stock.failed, 40)
			assert.Less(t, ours.failed, stock.failed)
			if !h.writes {
				assert.Zero(t, ours.failed)
				assert.Less(t, held, 30, "of the 50 that are its share")
			}
			heal()
		})
	}
}

// underPacketLoss returns how the Puts went, and how many the leader took.
func underPacketLoss(tb testing.TB, puts int, dial func(clientv3.Config) *clientv3.Client) (result tally, onLeader int) {
	c := startCluster(tb, etcdtest.Config{})
	cli, leader := dial(configFor(c)), must(c.Leader(tb.Context()))
	write(tb, cli, "k", 30)
	leader.LosePackets(0.2)
	var count atomic.Int64
	result = paced(tb, puts, 100, 2*patience, func(ctx context.Context) error {
		resp, err := cli.Put(ctx, "k", "v")
		if err == nil && resp.Header.MemberId == leader.ID() {
			count.Add(1)
		}
		return err
	})()
	return result, int(count.Load())
}

func TestWritesLeaveALeaderWhoseLinkLosesPackets(t *testing.T) {
	t.Parallel()
	const puts = 400
	_, stock := underPacketLoss(t, puts, func(cfg clientv3.Config) *clientv3.Client { return connectStock(t, cfg) })
	ours, onLeader := underPacketLoss(t, puts, func(cfg clientv3.Config) *clientv3.Client { return connect(t, cfg) })
	t.Logf("on the leader: clientv3 %d, Outrigger %d; p99 %v", stock, onLeader, ours.percentile(99))
	assert.LessOrEqual(t, ours.failed, onLeader+5, "more failed than can have been in flight")
	assert.Less(t, onLeader, stock/2)
}

// behindCallProxy freezes the follower that has a watch, and returns how the reads went and how late the watch was.
func behindCallProxy(tb testing.TB, awaitEvent bool, dial func(clientv3.Config) *clientv3.Client) (tally, time.Duration) {
	c := startCluster(tb, etcdtest.Config{})
	cli := dial(clientv3.Config{Endpoints: []string{must(c.StartCallProxy(c.Members()...)).Endpoint}})
	watch, carrier := watchOn(tb.Context(), tb, c, cli, "k")
	demote(tb, c, carrier)
	kv := leaderKV(tb, c)
	require.NoError(tb, carrier.Freeze())
	start, revisions := time.Now(), write(tb, kv, "k", 1)
	reads := paced(tb, 150, 50, 2*time.Second, getter(cli, "k"))
	if awaitEvent {
		expectEvents(tb, watch, revisions...)
	}
	late := time.Since(start)
	return reads(), late
}

func TestFrozenMemberBehindAProxyThatBalancesEachCall(t *testing.T) {
	t.Parallel()
	stock, _ := behindCallProxy(t, false, func(cfg clientv3.Config) *clientv3.Client { return connectStock(t, cfg) })
	ours, late := behindCallProxy(t, true, func(cfg clientv3.Config) *clientv3.Client { return connect(t, cfg) })
	t.Logf("clientv3 failed %d; Outrigger's slowest read took %v, and its watch %v", stock.failed, ours.percentile(100), late)
	assert.Greater(t, stock.failed, 40)
	assert.Zero(t, ours.failed)
}

// dialFrozenFirst returns how long a new client's first read takes if its first dial lands on a frozen member.
func dialFrozenFirst(tb testing.TB, deadline time.Duration, dial func(clientv3.Config) *clientv3.Client) (time.Duration, error) {
	c := startCluster(tb, etcdtest.Config{})
	frozen := must(c.Follower(tb.Context()))
	require.NoError(tb, frozen.Freeze())
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	forward(tb, l, hostPorts(frozen, must(c.Leader(tb.Context())))...)
	ctx, cancel := context.WithTimeout(tb.Context(), deadline)
	defer cancel()
	start := time.Now()
	_, err := dial(clientv3.Config{Endpoints: []string{l.Addr().String()}}).Get(ctx, "k")
	_, dials := frozen.Connections()
	require.Positive(tb, dials, "no dial landed on the frozen member")
	return time.Since(start), err
}

func TestDialThatLandsOnAFrozenMemberIsRaced(t *testing.T) {
	t.Parallel()
	const beforeADialTimesOut = 4500 * time.Millisecond
	_, err := dialFrozenFirst(t, time.Second, func(cfg clientv3.Config) *clientv3.Client { return connectStock(t, cfg) })
	assert.Error(t, err, "clientv3")
	assert.NoError(t, errorOf(dialFrozenFirst(t, beforeADialTimesOut, func(cfg clientv3.Config) *clientv3.Client { return open(t, cfg) })))
}

// BenchmarkPartialFaults fails if a target is missed.
func BenchmarkPartialFaults(b *testing.B) {
	ours := func(b *testing.B) func(clientv3.Config) *clientv3.Client {
		return func(cfg clientv3.Config) *clientv3.Client { return connect(b, cfg) }
	}
	for _, h := range allHeldCalls() {
		b.Run(h.name, func(b *testing.B) {
			result, held, _ := h.run(b, ours(b))
			assert.LessOrEqual(b, result.failed, 75*150/1000, "more than 150 ms of calls failed")
			if !h.writes {
				assert.Less(b, result.percentile(100), 200*time.Millisecond)
			}
			report(b, map[string]float64{"held": float64(held), "failed": float64(result.failed), "slowest-ms": ms(result.percentile(100))})
		})
	}
	b.Run("packet loss", func(b *testing.B) {
		result, onLeader := underPacketLoss(b, 100**faultSeconds, ours(b))
		assert.LessOrEqual(b, result.percentile(99), 100*time.Millisecond)
		report(b, map[string]float64{"on-leader": float64(onLeader), "failed": float64(result.failed), "p99-ms": ms(result.percentile(99))})
	})
	b.Run("proxy per call", func(b *testing.B) {
		result, late := behindCallProxy(b, true, ours(b))
		assert.Less(b, late, 8*time.Second)
		report(b, map[string]float64{"failed": float64(result.failed), "slowest-ms": ms(result.percentile(100)), "watch-ms": ms(late)})
	})
	b.Run("frozen dial", func(b *testing.B) {
		took, err := dialFrozenFirst(b, patience, func(cfg clientv3.Config) *clientv3.Client { return open(b, cfg) })
		require.NoError(b, err)
		assert.Less(b, took, time.Second)
		report(b, map[string]float64{"first-read-ms": ms(took)})
	})
}
