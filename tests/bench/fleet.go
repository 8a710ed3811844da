package main

import (
	"errors"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/tests/load"
	"github.com/outrigger/outrigger/tests/round"
)

const (
	watchingClients = 500
	// probeWindow spans two of the probes that even a sharing client sends for itself.
	probeWindow = 20 * time.Second
)

func measureFleet(b *bench) {
	b.printf("\n## %d clients, each with a watch\n", watchingClients)
	b.table("Health", "Probes/s in all", "Watches on the frozen member", "Last event, ms")
	const own, shared = "each client's own", "`WithSharedHealth`"
	b.measure(own, func() {
		probes, carried, lag := watchingFleet(b, load.Outrigger())
		b.row(own, whole(probes), carried, lag)
	})
	b.measure(shared, func() {
		probes, carried, lag := watchingFleet(b, load.Outrigger(client.WithSharedHealth(new(health.Group))))
		b.row(shared, b.judge(probes <= 100, whole(probes)), carried, b.judge(lag <= time.Second, lag))
	})
	measureCallingFleet(b)
}

// connectFleet returns clients that have each had an answer.
func connectFleet(b *bench, size int, who load.Contender, cfg clientv3.Config) []*clientv3.Client {
	ctx, fleet := b.bounded(), make([]*clientv3.Client, size)
	for i := range fleet {
		fleet[i] = b.connect(who, cfg)
		must(fleet[i].Get(ctx, "key"))
	}
	return fleet
}

func watchingFleet(b *bench, who load.Contender) (probeRate float64, carried int, lag time.Duration) {
	c := b.cluster(etcdtest.Config{})
	w := openWatches(b, "key", 1, connectFleet(b, watchingClients, who, direct(c))...)
	probes := func() (sum float64) {
		for _, method := range []string{"Range", "Status", "Check"} {
			sum += b.metric(c, "grpc_server_started_total", "grpc_method="+method)
		}
		return sum
	}
	b.sleep(round.Recovery)
	start, before := time.Now(), probes()
	b.sleep(probeWindow)
	window := time.Since(start)
	probeRate = (probes() - before) / window.Seconds()

	leader := must(c.Leader(b.ctx))
	followers := slices.DeleteFunc(c.Members(), func(m *etcdtest.Member) bool { return m == leader })
	victim := slices.MaxFunc(followers, func(a, b *etcdtest.Member) int { return w.carried[a.ID()] - w.carried[b.ID()] })
	if w.carried[victim.ID()] == 0 {
		check(errors.New("no follower carries a watch, so a freeze would prove nothing"))
	}
	return probeRate, w.carried[victim.ID()], w.timeToMove(b, c, victim)
}
