package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
	"github.com/outrigger/outrigger/tests/round"
)

const modestValue = "a value of modest size"

func measureWatches(b *bench) {
	b.table("Watches on one stream", "Time to move, ms")
	for _, count := range []int{b.watches / 10, b.watches} {
		b.measure(fmt.Sprint(count, " watches"), func() {
			c := b.cluster(etcdtest.Config{})
			cli := b.ready(relayed(c))
			w, members := openWatches(b, "moved", count, cli), c.Members()
			i := slices.IndexFunc(members, func(m *etcdtest.Member) bool { return w.carried[m.ID()] > 0 })
			check(c.MoveLeader(b.ctx, members[(i+1)%len(members)]))
			if carried := must(members[i].Metric(b.ctx, "etcd_debugging_mvcc_watcher_total")); int(carried) < count {
				check(fmt.Errorf("the victim carries only %.0f watches", carried))
			}
			took := w.timeToMove(b, c, members[i])
			cli.Close() // far quicker than a cancellation for each watch
			b.row(count, b.judge(took < 2*time.Second*time.Duration(max(count, 10_000))/10_000, took))
		})
	}
	b.table("Events", "clientv3, events/s", "Outrigger", "Ratio")
	measureEvents(b, "One per response, to 100 watches", 100, 300, 1)
	measureEvents(b, "100 per response, to 20 watches", 20, 100, 100)
}

// measureEvents uses one member and no relay, which leaves the clients the largest share of the work.
func measureEvents(b *bench, row string, watches, writes, keysPerWrite int) {
	const rounds = 51
	b.measure(row, func() {
		c := b.cluster(etcdtest.Config{Size: 1})
		clients := [2]*clientv3.Client{b.connect(load.Stock(), direct(c)), b.ready(direct(c))}
		var rates [2][]float64
		for turn := range 2 * rounds {
			who := (turn + 1) / 2 % 2 // ABBA, so that drift favours neither
			b.step(fmt.Sprint("turn ", turn), func() {
				w := openWatches(b, fmt.Sprint(turn, "/"), watches, clients[who])
				ctx, ops := b.bounded(), puts(w.prefix, keysPerWrite, modestValue)
				runtime.GC()
				start := time.Now()
				for range writes {
					must(c.Admin().Txn(ctx).Then(ops...).Commit())
				}
				check(w.await(ctx, writes*keysPerWrite))
				rates[who] = append(rates[who], float64(w.events.Load())/time.Since(start).Seconds())
			})
		}
		var paired []float64
		for round, ours := range rates[1] {
			paired = append(paired, ours/rates[0][round])
		}
		b.row(row, whole(median(rates[0])), whole(median(rates[1])), b.judge(median(paired) >= 0.95, median(paired)))
	})
}

// A watchSet is a number of watches over keys that are only ever put.
type watchSet struct {
	prefix string
	size   int
	// carried counts the watches by the member that created them.
	carried map[uint64]int
	// disorders counts events whose key's version did not follow the one before.
	events, disorders atomic.Int64
}

// openWatches opens each watches on every client. The clients do so at once, as each
// one that watches adds probes that would slow the next.
func openWatches(b *bench, prefix string, each int, clients ...*clientv3.Client) *watchSet {
	w := &watchSet{prefix: prefix, size: each * len(clients), carried: map[uint64]int{}}
	ctx, stop := context.WithCancel(b.ctx)
	var readers sync.WaitGroup
	b.cleanup(readers.Wait)
	b.cleanup(stop)
	defer context.AfterFunc(b.bounded(), stop)()
	created := make(chan clientv3.WatchResponse, w.size)
	for _, cli := range clients {
		readers.Go(func() {
			for range each {
				replies := cli.Watch(ctx, prefix, clientv3.WithPrefix(), clientv3.WithCreatedNotify())
				created <- <-replies
				readers.Go(func() { w.read(replies) })
			}
		})
	}
	for range w.size {
		reply := <-created
		if !reply.Created {
			check(errors.Join(errors.New("a watch was not created"), reply.Err(), ctx.Err()))
		}
		w.carried[reply.Header.MemberId]++
	}
	return w
}

func (w *watchSet) read(replies clientv3.WatchChan) {
	versions := map[string]int64{}
	for reply := range replies {
		for _, e := range reply.Events {
			if e.Kv.Version != versions[string(e.Kv.Key)]+1 {
				w.disorders.Add(1)
			}
			versions[string(e.Kv.Key)] = e.Kv.Version
		}
		w.events.Add(int64(len(reply.Events)))
	}
}

// await waits until the watches have had so many events each, once and in order.
func (w *watchSet) await(ctx context.Context, each int) error {
	want := int64(w.size * each)
	err := load.Until(ctx, "every watch has its events", func() bool { return w.events.Load() >= want })
	if w.events.Load() != want || w.disorders.Load() > 0 {
		return cmp.Or(err, fmt.Errorf("%d events for %d, of which %d are out of order", w.events.Load(), want, w.disorders.Load()))
	}
	return nil
}

// timeToMove runs from the freezing of a follower until every watch has delivered a write made just after.
func (w *watchSet) timeToMove(b *bench, c *etcdtest.Cluster, victim *etcdtest.Member) time.Duration {
	writer := connectFleet(b, 1, load.Stock(), direct(c, must(c.Leader(b.ctx))))[0]
	deliver := func(nth int) round.Wait {
		return func(ctx context.Context, _ round.Record) error {
			must(writer.Put(ctx, w.prefix, "value"))
			return w.await(ctx, nth)
		}
	}
	freeze := func(context.Context, *etcdtest.Cluster) (*etcdtest.Member, error) { return victim, victim.Freeze() }
	r := must(round.Script{Inject: freeze, During: deliver(1), After: deliver(2)}.Play(b.bounded(), c))
	return r.Healing.Sub(r.Injected)
}
