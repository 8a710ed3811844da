package tests

import (
	"context"
	"flag"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
)

var movedWatches = flag.Int("watches", 10_000, "how many watches BenchmarkWatchesMove puts on one stream")

// audience is a number of watches on one stream, over keys that are only ever put.
type audience struct {
	member  uint64 // which created the watches
	size    int64
	stop    context.CancelFunc
	readers sync.WaitGroup
	// disorders counts events whose key's version did not follow the one before.
	events, disorders atomic.Int64
}

func gatherAudience(b *testing.B, cli *clientv3.Client, prefix string, size int) *audience {
	ctx, stop := context.WithCancel(b.Context())
	a := &audience{size: int64(size), stop: stop}
	for range size {
		replies := cli.Watch(ctx, prefix, clientv3.WithPrefix(), clientv3.WithCreatedNotify())
		created := <-replies
		require.True(b, created.Created, "%v", created.Err())
		a.member = created.Header.MemberId
		a.readers.Go(func() {
			versions := map[string]int64{}
			for reply := range replies {
				for _, e := range reply.Events {
					if e.Kv.Version != versions[string(e.Kv.Key)]+1 {
						a.disorders.Add(1)
					}
					versions[string(e.Kv.Key)] = e.Kv.Version
				}
				a.events.Add(int64(len(reply.Events)))
			}
		})
	}
	return a
}

// await waits until the watches have had so many events each.
func (a *audience) await(b *testing.B, each int) {
	eventually(b, "every watch has its events", func() bool { return a.events.Load() >= a.size*int64(each) })
}

// dismiss ends the watches, and checks that each had its events once and in order.
func (a *audience) dismiss(b *testing.B, each int) {
	a.stop()
	a.readers.Wait()
	assert.Equal(b, a.size*int64(each), a.events.Load(), "events")
	assert.Zero(b, a.disorders.Load(), "events lost, repeated or out of order")
}

// BenchmarkWatchesMove times from the freezing of a follower until every watch that
// it carried has delivered a write made just after. The limit is 2 s per 10,000.
func BenchmarkWatchesMove(b *testing.B) {
	c := startCluster(b, etcdtest.Config{})
	cli := connect(b, configFor(c))
	a := gatherAudience(b, cli, "moved", *movedWatches)
	members := c.Members()
	i := slices.IndexFunc(members, func(m *etcdtest.Member) bool { return m.ID() == a.member })
	require.NoError(b, c.MoveLeader(bounded(b), members[(i+1)%len(members)]))
	writer := connect(b, clientv3.Config{Endpoints: []string{members[(i+1)%len(members)].Endpoint()}})
	carried := must(members[i].Metric(bounded(b), "etcd_debugging_mvcc_watcher_total"))
	require.GreaterOrEqual(b, int(carried), *movedWatches, "watches on the victim")

	start := time.Now()
	require.NoError(b, members[i].Freeze())
	must(writer.Put(bounded(b), "moved", "during"))
	a.await(b, 1)
	took := time.Since(start)

	require.NoError(b, c.Heal(bounded(b)))
	must(writer.Put(bounded(b), "moved", "after"))
	a.await(b, 2)
	// One stream's close is far quicker than a cancellation for each watch.
	require.NoError(b, cli.Close())
	a.dismiss(b, 2)
	assert.Less(b, took, 2*time.Second*time.Duration(max(*movedWatches, 10_000))/10_000)
	report(b, map[string]float64{"move-ms": ms(took)})
}

// BenchmarkThousandLeases keeps 1,000 leases of 5 s alive through a fault.
func BenchmarkThousandLeases(b *testing.B) {
	for _, fault := range []struct {
		name   string
		inject func(*etcdtest.Member) error
	}{
		{"killed", (*etcdtest.Member).Kill},
		{"frozen", (*etcdtest.Member).Freeze},
		{"isolated", func(m *etcdtest.Member) error { m.Isolate(); return nil }},
	} {
		b.Run("follower-"+fault.name, func(b *testing.B) {
			leasesUnderFault(b, true, func(_, renewer *etcdtest.Member) error { return fault.inject(renewer) })
		})
		hitLeader := func(leader, _ *etcdtest.Member) error { return fault.inject(leader) }
		b.Run("leader-"+fault.name, func(b *testing.B) { leasesUnderFault(b, false, hitLeader) })
		b.Run("leader-"+fault.name+"-behind-follower", func(b *testing.B) { leasesUnderFault(b, true, hitLeader) })
	}
}

func leasesUnderFault(b *testing.B, onFollower bool, inject func(leader, renewer *etcdtest.Member) error) {
	c := startCluster(b, etcdtest.Config{})
	leader := must(c.Leader(bounded(b)))
	cfg := configFor(c)
	if onFollower {
		cfg = withoutMember(cfg, leader)
	}
	cli := connect(b, cfg)
	leases := must(load.HoldLeases(bounded(b), cli, "leases/", 1000))
	defer leases.Close()
	renewer := memberOf(b, c, renewingMember(b, cli))
	require.Equal(b, onFollower, renewer != leader, "whether a follower renews")
	require.NoError(b, inject(leader, renewer))

	time.Sleep(time.Duration(*faultSeconds) * time.Second)
	require.NoError(b, leases.Audit(bounded(b), cli))
	during := leases.Lost(time.Time{}, time.Time{})
	require.NoError(b, c.Heal(bounded(b)))
	renewingMember(b, cli)
	require.NoError(b, leases.Audit(bounded(b), cli))
	after := leases.Lost(time.Time{}, time.Time{}) - during
	assert.Zero(b, during, "leases lost during the fault")
	assert.Zero(b, after, "leases lost on healing")
	report(b, map[string]float64{"lost-during": float64(during), "lost-on-healing": float64(after)})
}

// renewingMember waits for a renewal on the client's one lease stream, and says who answered.
func renewingMember(b *testing.B, cli *clientv3.Client) uint64 {
	ctx, cancel := context.WithCancel(bounded(b))
	defer cancel()
	renewal := <-must(cli.KeepAlive(ctx, must(cli.Grant(ctx, 60)).ID))
	require.NotNil(b, renewal)
	return renewal.MemberId
}

// BenchmarkEventThroughput compares events per second with clientv3's. One member,
// with no relay, leaves the clients the largest share of the work.
func BenchmarkEventThroughput(b *testing.B) {
	const rounds = 21
	for _, shape := range []eventShape{
		{name: "fan-out", watches: 100, writes: 300, keysPerWrite: 1},
		{name: "batches", watches: 20, writes: 100, keysPerWrite: 100},
	} {
		b.Run(shape.name, func(b *testing.B) {
			c := startCluster(b, etcdtest.Config{Size: 1})
			cfg := clientv3.Config{Endpoints: []string{c.Members()[0].DirectEndpoint()}, Logger: zap.NewNop()}
			plain := must(clientv3.New(cfg))
			defer plain.Close()
			clients := [2]*clientv3.Client{plain, connect(b, cfg)}
			var rates [2][]float64
			for turn := range 2 * rounds {
				// The order is ABBA, so that drift favours neither.
				who := (turn + 1) / 2 % 2
				rates[who] = append(rates[who], shape.rate(b, clients[who], c.Admin(), strconv.Itoa(turn)+"/"))
			}
			theirs, ours := load.Median(rates[0]), load.Median(rates[1])
			assert.GreaterOrEqual(b, ours/theirs, 0.95, "share of clientv3's throughput")
			report(b, map[string]float64{"clientv3-events/s": theirs, "outrigger-events/s": ours, "ratio": ours / theirs})
		})
	}
}

type eventShape struct {
	name                          string
	watches, writes, keysPerWrite int
}

// rate returns the events per second that watcher receives while writer writes flat out.
func (s eventShape) rate(b *testing.B, watcher, writer *clientv3.Client, prefix string) float64 {
	a := gatherAudience(b, watcher, prefix, s.watches)
	var puts []clientv3.Op
	for i := range s.keysPerWrite {
		puts = append(puts, clientv3.OpPut(prefix+strconv.Itoa(i), "a value of modest size"))
	}
	ctx, each := bounded(b), s.writes*s.keysPerWrite
	runtime.GC()
	start := time.Now()
	for range s.writes {
		must(writer.Txn(ctx).Then(puts...).Commit())
	}
	a.await(b, each)
	took := time.Since(start)
	a.dismiss(b, each)
	return float64(each*s.watches) / took.Seconds()
}
