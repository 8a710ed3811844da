package main

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/load"
	"github.com/outrigger/outrigger/tests/round"
)

const comebackLimit = 2 * time.Second

func measureRecovery(b *bench) {
	b.printf("\nEach fault lasts %v. Times are in ms.\n", b.hold)
	b.table("Fault", "Failed calls", "Slowest Get", "Gap", "Comeback", "Watch lag", "Leases lost", "Exactly-once: failed calls", "Its slowest call", "Batched too: failed calls")
	for _, fault := range etcdtest.Faults() {
		b.measure(fault.Name, func() { recoverFrom(b, fault) })
	}
	b.table("Whole cluster down for", "First write after its return")
	b.measure("outage", func() {
		c := b.cluster(etcdtest.Config{})
		cli, script := b.ready(relayed(c)), round.Timed(killAll, 2*b.hold)
		script.After = func(context.Context, round.Record) error { return errorOf(cli.Put(b.bounded(), "key", "back")) }
		r := must(script.Play(b.ctx, c))
		b.row((2 * b.hold).String(), b.judge(r.End.Sub(r.Healed) < comebackLimit, r.End.Sub(r.Healed)))
	})
}

func recoverFrom(b *bench, fault etcdtest.Fault) {
	c := b.cluster(etcdtest.Config{})
	gauge := b.gauge(c)
	run := b.keep(load.Outrigger().Start(b.bounded(), relayed(c), load.Config{}))
	onceRun := b.keep(load.Start(b.bounded(), b.ready(relayed(c), client.WithExactlyOnceWrites("receipts")), load.Config{}))
	batched := b.ready(relayed(c), client.WithExactlyOnceWrites("receipts"), client.WithWriteBatching())
	batchedRun := b.keep(load.Start(b.bounded(), batched, load.Config{Gets: -1, Swaps: -1, Puts: 10, Burst: 16, CallsOnly: true}))
	term, script := client.Health(run.Client()).Term, round.Timed(fault.Inject, b.hold)
	script.After = func(_ context.Context, r round.Record) error {
		return load.AwaitState(b.bounded(), run.Client(), r.Victim, health.Healthy)
	}
	r := must(script.Play(b.ctx, c))
	load.StopAll(run, onceRun, batchedRun)
	b.verify(c, run)
	b.verify(c, onceRun)
	b.verify(c, batchedRun)
	batchedFailed := batchedRun.Summary(time.Time{}, time.Time{}).Failed

	var open time.Time
	s, once := run.Summary(open, open), onceRun.Summary(open, open)
	gap, comeback, lag, lost := gauge.Gap(r.Injected, r.End), r.End.Sub(r.Healed), run.WatchLag(open, open), run.LeasesLost(open, open)
	mayFail, getLimit, lagLimit := 0, 150*time.Millisecond, 150*time.Millisecond
	if fault.Leader || client.Health(run.Client()).Term != term {
		mayFail, lagLimit = 3, time.Second // writes of each kind
	}
	if fault.Leader {
		getLimit += gap
	} else if strings.HasSuffix(fault.Name, "stuttering") {
		getLimit = 200 * time.Millisecond
	}
	onlyUnknownWrites := s.Get.Failed == 0 && !slices.ContainsFunc(s.Errors, func(err error) bool { return retry.OutcomeOf(err) != retry.Unknown })
	b.row(strings.ReplaceAll(fault.Name, "-", " "), b.judge(onlyUnknownWrites && max(s.Put.Failed, s.Swap.Failed) <= mayFail, s.Failed),
		b.judge(s.Get.Slowest <= getLimit, s.Get.Slowest), gap, b.judge(comeback <= comebackLimit, comeback),
		b.judge(lag <= lagLimit, lag), b.judge(lost == 0, lost), b.judge(once.Failed == 0, once.Failed), once.Slowest, b.judge(batchedFailed == 0, batchedFailed))
}
