package main

import (
	"context"
	"errors"
	"fmt"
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

const (
	callingClients, fleetRounds = 1000, 3
	// electionSlackMS is half the range from which etcd draws its election timeout.
	electionSlackMS = 500
)

// A fleetFault is one after which a whole fleet looks for a member at once.
type fleetFault struct {
	name   string
	inject round.Fault
	// outage leaves the time that the cluster was down out of its gap.
	outage bool
}

// fleetResult sums up the rounds of one fault.
type fleetResult struct {
	gaps                    []float64 // in ms
	calls, failed           int
	attemptsPerCall, probes float64 // the worst of any round
}

func (r fleetResult) gapText() string {
	return fmt.Sprintf("%.0f (%.0f–%.0f)", median(r.gaps), slices.Min(r.gaps), slices.Max(r.gaps))
}

func measureCallingFleet(b *bench) {
	b.printf("\n## %d clients that call\n\nEach fault lasts %v. Gaps are in ms, as the median and the range of %d rounds. "+
		"The last four columns are Outrigger's.\n", callingClients, b.hold, fleetRounds)
	b.table("Fault", "Gap, no fleet", "Gap, tuned clientv3", "Gap, Outrigger", "Calls", "Failed", "Attempts per call", "Peak probes/s")
	kill := faultNamed("leader-killed")
	for _, f := range []fleetFault{{kill.Description, kill.Inject, false}, {"return after an outage", killAll, true}} {
		b.measure(f.name, func() {
			c := b.cluster(etcdtest.Config{})
			var alone fleetResult
			for range fleetRounds {
				f.play(b, c, &alone, nil)
			}
			theirs, ours := f.playToFleet(b, c, load.Tuned()), f.playToFleet(b, c, load.Outrigger())
			b.row(f.name, alone.gapText(), theirs.gapText(), b.judge(median(ours.gaps) <= median(alone.gaps)+electionSlackMS, ours.gapText()),
				ours.calls, ours.failed, b.judge(ours.attemptsPerCall < 1.3, ours.attemptsPerCall), whole(ours.probes))
		})
	}
}

func faultNamed(name string) etcdtest.Fault {
	faults := etcdtest.Faults()
	return faults[slices.IndexFunc(faults, func(f etcdtest.Fault) bool { return f.Name == name })]
}

func killAll(_ context.Context, c *etcdtest.Cluster) (*etcdtest.Member, error) {
	for _, m := range c.Members() {
		check(m.Kill())
	}
	return nil, nil
}

// play plays one round, and records the cluster's gap.
func (f fleetFault) play(b *bench, c *etcdtest.Cluster, result *fleetResult, progress func(round.Record)) round.Record {
	gauge, script := b.gauge(c), round.Timed(f.inject, b.hold)
	defer gauge.Close()
	script.Progress = progress
	r := must(script.Play(b.ctx, c))
	from := r.Injected
	if f.outage {
		from = r.Healing
	}
	result.gaps = append(result.gaps, float64(gauge.Gap(from, r.End).Milliseconds()))
	return r
}

func (f fleetFault) playToFleet(b *bench, c *etcdtest.Cluster, who load.Contender) (result fleetResult) {
	b.step(who.Name, func() {
		cfg, meter := direct(c), new(load.Meter)
		cfg.DialOptions = meter.DialOptions()
		fleet := connectFleet(b, callingClients, who, cfg)
		for range fleetRounds {
			run := b.keep(load.Start(b.bounded(), fleet[0], load.Config{Others: fleet[1:], CallsOnly: true}))
			sampling, stopSampling := context.WithCancel(b.bounded())
			peak := make(chan float64, 1)
			go func() { peak <- meter.PeakProbeRate(sampling) }()
			var attemptsBefore int64
			r := f.play(b, c, &result, func(r round.Record) {
				if !r.Injected.IsZero() && r.Healing.IsZero() {
					attemptsBefore = meter.Attempts()
				}
			})
			run.Stop()
			stopSampling()
			s := run.Summary(r.Injected, time.Time{})
			result.calls, result.failed, result.probes = result.calls+s.Calls, result.failed+s.Failed, max(result.probes, <-peak)
			result.attemptsPerCall = max(result.attemptsPerCall, float64(meter.Attempts()-attemptsBefore)/float64(s.Calls))
			if who.NotApplied != nil {
				b.verify(c, run)
			}
		}
	})
	return result
}
