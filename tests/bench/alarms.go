package main

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
)

// A condition looks like trouble, and is none.
type condition struct {
	name    string
	prepare func(*bench, *etcdtest.Cluster)
	// beside are made in turn next to the load, with interval between them.
	beside   []clientv3.Op
	interval time.Duration
}

func measureAlarms(b *bench) {
	b.printf("\nEach condition lasts %v.\n", b.hold)
	b.table("Condition", "Extra requests, %", "Ejections", "Failed calls", "Slowest, ms")
	for _, cond := range []condition{
		{name: "None"},
		{name: "80 ms round trips", prepare: func(_ *bench, c *etcdtest.Cluster) {
			for _, m := range c.Members() {
				m.Delay(40 * time.Millisecond)
			}
		}},
		{name: "CPU saturated", prepare: saturateCPU},
		{"Ten 1 MB values a second mixed in", nil, []clientv3.Op{clientv3.OpPut("large", strings.Repeat("x", 1<<20)), clientv3.OpGet("large")}, 100 * time.Millisecond},
		{"A 100,000-key range a second mixed in", fillKeys, []clientv3.Op{clientv3.OpGet("many/", clientv3.WithPrefix())}, time.Second},
	} {
		b.measure(cond.name, func() { cond.measure(b) })
	}
}

func (cond condition) measure(b *bench) {
	const served = "grpc_server_started_total"
	c := b.cluster(etcdtest.Config{})
	if cond.prepare != nil {
		cond.prepare(b, c)
	}
	core, warnings := observer.New(zap.WarnLevel)
	cfg := relayed(c)
	cfg.Logger = zap.New(core)
	run := b.keep(load.Start(b.bounded(), b.ready(cfg), load.Config{CallsOnly: true}))

	before, start, calls := b.metric(c, served), time.Now(), 0
	for ; cond.beside != nil && time.Since(start) < b.hold; calls++ {
		must(run.Client().Do(b.bounded(), cond.beside[calls%len(cond.beside)]))
		b.sleep(cond.interval)
	}
	b.sleep(b.hold - time.Since(start))
	run.Stop()
	s := run.Summary(start, time.Time{})
	extra := 100 * ((b.metric(c, served)-before)/float64(calls+s.Calls) - 1)
	b.row(cond.name, b.judge(extra < 2, decimals(1, extra)), b.judge(warnings.Len() == 0, warnings.Len()), b.judge(s.Failed == 0, s.Failed), s.Slowest)
}

// saturateCPU spins two goroutines per core, which starves the client as well as etcd.
func saturateCPU(b *bench, _ *etcdtest.Cluster) {
	ctx, stop := context.WithCancel(b.ctx)
	b.cleanup(stop)
	for range 2 * runtime.NumCPU() {
		go func() {
			for ctx.Err() == nil {
			}
		}()
	}
}

func fillKeys(b *bench, c *etcdtest.Cluster) {
	for batch := range 1000 {
		must(c.Admin().Txn(b.ctx).Then(puts(fmt.Sprintf("many/%d/", batch), 100, modestValue)...).Commit())
	}
}
