package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/cluster"
	"github.com/outrigger/outrigger/internal/load"
	"github.com/outrigger/outrigger/internal/wait"
)

const (
	watchingClients, callingClients = 500, 1000
	// probeWindow spans two of the probes that even a sharing client sends for itself.
	probeWindow = 20 * time.Second
	stormRounds = 3
	// electionSlack is half the range from which etcd draws its election timeout.
	electionSlack = 500 * time.Millisecond
)

func measureFleet(ctx context.Context, opts options, p *page) error {
	p.printf("\n## %d clients, each with a watch\n\nProbes are the Range, Status and health calls that the members count in %v of quiet. "+
		"Then the follower with the most watches freezes, and the time runs until every watch has a write made just after. "+
		"With sharing, the targets are 100 probes/s and 1,000 ms.\n", watchingClients, probeWindow)
	p.table("Health", "Probes/s in all", "Watches on the frozen member", "Last event, ms")
	for _, shared := range []bool{false, true} {
		if err := measureWatchers(ctx, p, shared); err != nil {
			return err
		}
	}
	return measureStorms(ctx, opts, p)
}

// connectFleet returns clients that have each had an answer.
func connectFleet(ctx context.Context, size int, who contender, cfg clientv3.Config) (fleet []*clientv3.Client, err error) {
	ctx, cancel := context.WithTimeout(ctx, 2*patience)
	defer cancel()
	for range size {
		cli, err := who.connect(cfg)
		if err == nil {
			fleet = append(fleet, cli)
			_, err = cli.Get(ctx, "key")
		}
		if err != nil {
			closeFleet(fleet)
			return nil, err
		}
	}
	return fleet, nil
}

func closeFleet(fleet []*clientv3.Client) {
	for _, cli := range fleet {
		cli.Close()
	}
}

func measureWatchers(ctx context.Context, p *page, shared bool) error {
	c, err := cluster.Start(ctx, cluster.Config{})
	if err != nil {
		return err
	}
	defer c.Close()
	name, who := "each client's own", outrigger()
	if shared {
		name, who = "`WithSharedHealth`", outrigger(client.WithSharedHealth(new(health.Group)))
	}
	fleet, err := connectFleet(ctx, watchingClients, who, direct(c))
	if err != nil {
		return err
	}
	defer closeFleet(fleet)
	ctx, cancel := context.WithTimeout(ctx, probeWindow+2*patience)
	defer cancel()
	watches, carried := make([]clientv3.WatchChan, len(fleet)), map[uint64]int{}
	// All at once, as each open watch adds probes that would slow the opening of the next.
	var opening sync.WaitGroup
	for i, cli := range fleet {
		opening.Go(func() { watches[i] = cli.Watch(ctx, "key", clientv3.WithCreatedNotify()) })
	}
	opening.Wait()
	for _, watch := range watches {
		created := <-watch
		if !created.Created {
			return errors.Join(errors.New("a watch was not created"), created.Err(), ctx.Err())
		}
		carried[created.Header.MemberId]++
	}
	rate, err := probeRate(ctx, c)
	if err != nil {
		return err
	}
	leader, err := c.Leader(ctx)
	if err != nil {
		return err
	}
	followers := slices.DeleteFunc(c.Members(), func(m *cluster.Member) bool { return m == leader })
	victim := slices.MaxFunc(followers, func(a, b *cluster.Member) int { return carried[a.ID()] - carried[b.ID()] })
	if carried[victim.ID()] == 0 {
		return errors.New("no follower carries a watch, so a freeze would prove nothing")
	}
	lag, err := lagAfterFreeze(ctx, c, leader, victim, watches)
	if err != nil {
		return err
	}
	p.row(name, p.judge(!shared || rate <= 100, "%.0f", rate), carried[victim.ID()], p.judge(!shared || lag <= time.Second, "%d", lag.Milliseconds()))
	return nil
}

func probeRate(ctx context.Context, c *cluster.Cluster) (float64, error) {
	var probes [2]float64
	var times [2]time.Time
	for i, pause := range []time.Duration{recovery, probeWindow} {
		if err := wait.For(ctx, pause); err != nil {
			return 0, err
		}
		times[i] = time.Now()
		for _, m := range c.Members() {
			for _, method := range []string{"Range", "Status", "Check"} {
				n, err := m.Metric(ctx, "grpc_server_started_total", "grpc_method="+method)
				if err != nil {
					return 0, err
				}
				probes[i] += n
			}
		}
	}
	return (probes[1] - probes[0]) / times[1].Sub(times[0]).Seconds(), nil
}

func lagAfterFreeze(ctx context.Context, c *cluster.Cluster, leader, victim *cluster.Member, watches []clientv3.WatchChan) (time.Duration, error) {
	cfg := direct(c)
	cfg.Endpoints = []string{leader.DirectEndpoint()}
	writer, err := connectFleet(ctx, 1, stock(), cfg)
	if err != nil {
		return 0, err
	}
	defer closeFleet(writer)
	start := time.Now()
	if err := victim.Freeze(); err != nil {
		return 0, err
	}
	if _, err := writer[0].Put(ctx, "key", "value"); err != nil {
		return 0, err
	}
	for _, watch := range watches {
		if reply := <-watch; len(reply.Events) != 1 {
			return 0, errors.Join(errors.New("a watch did not get its event"), reply.Err(), ctx.Err())
		}
	}
	lag := time.Since(start)
	return lag, victim.Thaw()
}

// A storm is an ordeal after which a whole fleet looks for a member at once.
type storm struct {
	ordeal
	// outage leaves the time that the cluster was down out of its gap.
	outage bool
}

func storms(hold time.Duration) []storm {
	faults := cluster.Faults()
	kill := faults[slices.IndexFunc(faults, func(f cluster.Fault) bool { return f.Name == "leader-killed" })]
	return []storm{{ordeal: catalogued(kill, hold)}, {outage: true, ordeal: ordeal{name: "return after an outage", inflict: func(ctx context.Context, c *cluster.Cluster) error {
		for _, m := range c.Members() {
			if err := m.Kill(); err != nil {
				return err
			}
		}
		return wait.For(ctx, hold)
	}}}}
}

func measureStorms(ctx context.Context, opts options, p *page) error {
	p.printf("\n## %d clients that call\n\nThe clients take turns at 200 calls a second in all, with 5 s deadlines, and do not share health. "+
		"Each fault lasts %v, and is played %d times without the fleet and %[3]d times with it. "+
		"Gaps are in ms, as the median and the range; after an outage they run from the restart. "+
		"Election timeouts are random, so the fleet's median may be %v longer. "+
		"Attempts, from the fault until %v after the recovery, must stay under 1.3 per call in the worst round. "+
		"They leave out probes, which are counted on the clients' connections.\n", callingClients, opts.hold, stormRounds, electionSlack, recovery)
	p.table("Fault", "Gap, no fleet", "Gap, with the fleet", "Calls", "Failed", "Attempts per call", "Peak probes/s")
	for _, s := range storms(opts.hold) {
		if err := s.measure(ctx, p); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
	}
	return nil
}

// toll is what the rounds of a storm cost.
type toll struct {
	gaps                    []float64 // in ms
	calls, failed           int
	attemptsPerCall, probes float64 // the worst of any round
}

func (t *toll) gapText() string {
	return fmt.Sprintf("%.0f (%.0f–%.0f)", load.Median(t.gaps), slices.Min(t.gaps), slices.Max(t.gaps))
}

func (s storm) measure(ctx context.Context, p *page) error {
	c, err := cluster.Start(ctx, cluster.Config{})
	if err != nil {
		return err
	}
	defer c.Close()
	var alone, crowded toll
	for range stormRounds {
		if err := s.gauge(ctx, c, &alone); err != nil {
			return err
		}
	}
	cfg, meter := direct(c), new(load.Meter)
	cfg.DialOptions = meter.DialOptions()
	fleet, err := connectFleet(ctx, callingClients, outrigger(), cfg)
	if err != nil {
		return err
	}
	defer closeFleet(fleet)
	for range stormRounds {
		if err := s.meet(ctx, c, fleet, meter, &crowded); err != nil {
			return err
		}
	}
	noSlower := load.Median(crowded.gaps) <= load.Median(alone.gaps)+float64(electionSlack.Milliseconds())
	p.row(s.name, alone.gapText(), p.judge(noSlower, "%s", crowded.gapText()), crowded.calls, crowded.failed,
		p.judge(crowded.attemptsPerCall < 1.3, "%.2f", crowded.attemptsPerCall), fmt.Sprintf("%.0f", crowded.probes))
	return nil
}

// gauge plays one round, and records the cluster's gap.
func (s storm) gauge(ctx context.Context, c *cluster.Cluster, t *toll) error {
	gauge, err := load.StartGauge(c)
	if err != nil {
		return err
	}
	defer gauge.Close()
	r, err := s.play(ctx, c)
	from := r.injected
	if s.outage {
		from = r.healed
	}
	t.gaps = append(t.gaps, float64(gauge.Gap(from, r.end).Milliseconds()))
	return err
}

// meet plays one round while the fleet calls.
func (s storm) meet(ctx context.Context, c *cluster.Cluster, fleet []*clientv3.Client, meter *load.Meter, t *toll) error {
	setUp, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	cli := load.Spread(fleet)
	defer cli.Close()
	run, err := load.Start(setUp, cli, load.Config{Leases: -1, NoWatch: true})
	if err != nil {
		return err
	}
	defer run.Close()

	var from time.Time
	var attemptsBefore int64
	inflict := s.inflict
	s.inflict = func(ctx context.Context, c *cluster.Cluster) error {
		from, attemptsBefore = time.Now(), meter.Attempts()
		return inflict(ctx, c)
	}
	sampling, stopSampling := context.WithCancel(ctx)
	peak := make(chan float64)
	go func() { peak <- meter.PeakProbeRate(sampling) }()
	err = s.gauge(ctx, c, t)
	run.Stop()
	stopSampling()
	t.probes = max(t.probes, <-peak)
	if err != nil {
		return err
	}
	summary := run.Summary(from, time.Time{})
	t.calls, t.failed = t.calls+summary.Calls, t.failed+summary.Failed
	t.attemptsPerCall = max(t.attemptsPerCall, float64(meter.Attempts()-attemptsBefore)/float64(summary.Calls))
	return verify(ctx, c, run)
}
