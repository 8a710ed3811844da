package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
	"github.com/outrigger/outrigger/tests/round"
)

const (
	// ballastMB is the data that makes a defragmentation take a while.
	ballastMB = 100
	// charted is the fault that chartFile shows.
	charted, chartFile = "follower frozen (SIGSTOP)", "failover.svg"
)

// A result is how one contender fared in a round, or in all of them.
type result struct {
	name       string
	calls      []load.Call
	watchLag   time.Duration
	leasesLost int
}

func (r *result) add(more result) {
	r.name, r.calls = more.name, append(r.calls, more.calls...)
	r.watchLag, r.leasesLost = max(r.watchLag, more.watchLag), r.leasesLost+more.leasesLost
}

func measureFaults(b *bench) {
	c := b.cluster(etcdtest.Config{})
	b.printf("\n![Latency of each client over time: %s](%s)\n\nEach fault lasts %v. Times are in ms.\n", charted, chartFile, b.hold)
	b.table("Fault", "Gap", "Client", "Failed calls", "p99", "Worst stall", "Watch lag", "Leases lost")
	var sums [3]result
	play := func(name string, script round.Script) {
		r, gap, results := compare(b, c, script)
		lead := []any{name, gap}
		for i, res := range results {
			s := load.Summarize(res.calls)
			b.row(append(lead, res.name, s.Failed, s.P99, s.Slowest, res.watchLag, res.leasesLost)...)
			lead = []any{"", ""}
			sums[i].add(res)
		}
		if name == charted {
			b.save(chartFile, chart(name, r, results))
		}
	}
	for _, fault := range etcdtest.Faults() {
		b.measure(fault.Description, func() { play(fault.Description, round.Timed(fault.Inject, b.hold)) })
	}
	const restart = "rolling restart"
	b.measure(restart, func() {
		play(restart, inTurn(b, func(m *etcdtest.Member) {
			check(m.Stop(b.ctx))
			b.sleep(time.Second)
		}))
	})
	// The ballast comes last, as it would slow every restart.
	defragment := fmt.Sprintf("each member defragmented, with %d MB", ballastMB)
	b.measure(defragment, func() {
		for i := range ballastMB {
			must(c.Admin().Put(b.bounded(), fmt.Sprint("ballast/", i), strings.Repeat("x", 1<<20)))
		}
		play(defragment, inTurn(b, func(m *etcdtest.Member) { must(c.Admin().Defragment(b.bounded(), m.DirectEndpoint())) }))
	})

	const factor = 50
	most := load.Summarize(sums[1].calls).Failed / factor
	b.printf("\n## All faults together\n\nOutrigger may fail at most 1/%d as many calls as tuned clientv3, which here is %d.\n", factor, most)
	b.table("Client", "Calls", "Failed calls", "p99", "Worst stall", "Worst watch lag", "Leases lost")
	for _, sum := range sums {
		s := load.Summarize(sum.calls)
		b.row(sum.name, s.Calls, b.judge(sum.name != "Outrigger" || s.Failed <= most, s.Failed), s.P99, s.Slowest, sum.watchLag, sum.leasesLost)
	}
}

// inTurn does something to each member, and gives the cluster a healthy second after each.
func inTurn(b *bench, act func(*etcdtest.Member)) round.Script {
	return round.Timed(func(ctx context.Context, c *etcdtest.Cluster) (*etcdtest.Member, error) {
		for _, m := range c.Members() {
			act(m)
			check(c.Heal(ctx))
			b.sleep(time.Second)
		}
		return nil, nil
	}, 0)
}

// compare plays a script to new clients, so that none carries a backoff or a moved watch over from the last.
func compare(b *bench, c *etcdtest.Cluster, script round.Script) (r round.Record, gap time.Duration, results []result) {
	gauge, contenders := b.gauge(c), []load.Contender{load.Stock(), load.Tuned(), load.Outrigger()}
	var runs []*load.Run
	for _, who := range contenders {
		runs = append(runs, b.keep(who.Start(b.bounded(), relayed(c), load.Config{})))
	}
	r = must(script.Play(b.ctx, c))
	load.StopAll(runs...)
	b.verify(c, runs[2])
	for i, run := range runs {
		results = append(results, result{contenders[i].Name, run.Calls(r.Start, r.End), run.WatchLag(r.Start, r.End), run.LeasesLost(r.Start, time.Time{})})
	}
	return r, gauge.Gap(r.Start, r.End), results
}
