package main

import (
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
	"github.com/outrigger/outrigger/tests/partial"
)

func measurePartial(b *bench) {
	ready := func(cfg clientv3.Config) *clientv3.Client { return b.ready(cfg) }
	b.printf("\nTimes are in ms.\n")
	b.table("Calls that the path holds", "Sent there", "Failed", "Slowest")
	for _, held := range partial.AllHeld() {
		b.measure(held.Name, func() {
			const leaveWithinMS = 150
			r, _, err := held.Run(b.bounded(), b.cluster(etcdtest.Config{}), ready)
			check(err)
			b.row(held.Name, r.Sent, b.judge(r.Failed <= partial.Rate*leaveWithinMS/1000, r.Failed), b.judge(!held.Op.IsGet() || r.Slowest < 200*time.Millisecond, r.Slowest))
		})
	}
	b.measure("packet loss", func() {
		r := must(partial.PacketLoss(b.ctx, b.cluster(etcdtest.Config{}), ready))(int(100 * b.hold.Seconds()))
		b.table("", "Puts", "Sent there", "Failed", "p99")
		b.row("20% packet loss to the leader", r.Calls, r.Sent, r.Failed, b.judge(r.P99 <= 100*time.Millisecond, r.P99))
	})
	b.table("A frozen member", "Failed reads", "Slowest read", "Watch moved in")
	b.measure("proxy", func() {
		reads, late, err := partial.FrozenBehindProxy(b.bounded(), b.cluster(etcdtest.Config{}), ready, partial.Deadline, true)
		check(err)
		b.row("Behind a proxy that balances each call", b.judge(reads.Failed == 0, reads.Failed), reads.Slowest, b.judge(late < 8*time.Second, late))
	})
	b.measure("first dial", func() {
		open := func(cfg clientv3.Config) *clientv3.Client { return b.connect(load.Outrigger(), cfg) }
		read := load.Summarize([]load.Call{must(partial.FrozenFirstDial(b.ctx, b.cluster(etcdtest.Config{}), open, patience))})
		b.row("Gets the first dial through a load balancer", read.Failed, b.judge(read.Failed == 0 && read.Slowest < time.Second, read.Slowest), "")
	})
}
