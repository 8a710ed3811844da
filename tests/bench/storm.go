package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/internal/wait"
	"github.com/outrigger/outrigger/tests/load"
)

const (
	callingClients = 1000
	stormRounds    = 3
	// electionSlack is half the range from which etcd draws its election timeout.
	electionSlack = 500 * time.Millisecond
)

// A storm is an ordeal after which a whole fleet looks for a member at once.
type storm struct {
	ordeal
	// outage leaves the time that the cluster was down out of its gap.
	outage bool
}

func storms(hold time.Duration) []storm {
	faults := etcdtest.Faults()
	kill := faults[slices.IndexFunc(faults, func(f etcdtest.Fault) bool { return f.Name == "leader-killed" })]
	return []storm{{ordeal: catalogued(kill, hold)}, {outage: true, name: "return after an outage", inflict: func(ctx context.Context, c *etcdtest.Cluster) error {
		for _, m := range c.Members() {
			if err := m.Kill(); err != nil {
				return err
			}
		}
		return wait.For(ctx, hold)
	}}}
}

func measureStorms(ctx context.Context, opts options, p *page) error {
	p.printf("\n## %d clients that call\n\nThe clients take turns at 200 calls a second in all, with 5 s deadlines, and do not share health. "+
		"Each fault lasts %v, and is played %d times with no fleet, with a fleet of tuned clientv3, and with one of Outrigger, which the other columns are about. "+
		"Gaps are in ms, as the median and the range; after an outage they run from the restart. "+
		"Election timeouts are random, so the fleet's median may be %v longer. "+
		"Attempts, from the fault until %v after the recovery, must stay under 1.3 per call in the worst round. "+
		"They leave out probes, which are counted on the clients' connections.\n", callingClients, opts.hold, stormRounds, electionSlack, recovery)
	p.table("Fault", "Gap, no fleet", "Gap, tuned clientv3", "Gap, Outrigger", "Calls", "Failed", "Attempts per call", "Peak probes/s")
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
	c, err := etcdtest.Start(ctx, etcdtest.Config{})
	if err != nil {
		return err
	}
	defer c.Close()
	var alone toll
	for range stormRounds {
		if err := s.gauge(ctx, c, &alone); err != nil {
			return err
		}
	}
	theirs, err := s.crowd(ctx, c, tuned(), nil)
	if err != nil {
		return err
	}
	crowded, err := s.crowd(ctx, c, outrigger(), verify)
	if err != nil {
		return err
	}
	noSlower := load.Median(crowded.gaps) <= load.Median(alone.gaps)+float64(electionSlack.Milliseconds())
	p.row(s.name, alone.gapText(), theirs.gapText(), p.judge(noSlower, "%s", crowded.gapText()), crowded.calls, crowded.failed,
		p.judge(crowded.attemptsPerCall < 1.3, "%.2f", crowded.attemptsPerCall), fmt.Sprintf("%.0f", crowded.probes))
	return nil
}

// crowd plays the rounds with a fleet, and has check, if any, look at each round's writes.
func (s storm) crowd(ctx context.Context, c *etcdtest.Cluster, who contender, check func(context.Context, *etcdtest.Cluster, *load.Run) error) (t toll, err error) {
	cfg, meter := direct(c), new(load.Meter)
	cfg.DialOptions = meter.DialOptions()
	fleet, err := connectFleet(ctx, callingClients, who, cfg)
	if err != nil {
		return t, err
	}
	defer closeFleet(fleet)
	cli := load.Spread(fleet)
	defer cli.Close()
	for range stormRounds {
		setUp, cancel := context.WithTimeout(ctx, patience)
		run, err := load.Start(setUp, cli, load.Config{Leases: -1, NoWatch: true})
		if cancel(); err != nil {
			return t, err
		}
		if err = s.meet(ctx, c, run, meter, &t); err == nil && check != nil {
			err = check(ctx, c, run)
		}
		if run.Close(); err != nil {
			return t, err
		}
	}
	return t, nil
}

// gauge plays one round, and records the cluster's gap.
func (s storm) gauge(ctx context.Context, c *etcdtest.Cluster, t *toll) error {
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
func (s storm) meet(ctx context.Context, c *etcdtest.Cluster, run *load.Run, meter *load.Meter, t *toll) error {
	var from time.Time
	var attemptsBefore int64
	inflict := s.inflict
	s.inflict = func(ctx context.Context, c *etcdtest.Cluster) error {
		from, attemptsBefore = time.Now(), meter.Attempts()
		return inflict(ctx, c)
	}
	sampling, stopSampling := context.WithCancel(ctx)
	peak := make(chan float64)
	go func() { peak <- meter.PeakProbeRate(sampling) }()
	err := s.gauge(ctx, c, t)
	run.Stop()
	stopSampling()
	t.probes = max(t.probes, <-peak)
	if err != nil {
		return err
	}
	summary := run.Summary(from, time.Time{})
	t.calls, t.failed = t.calls+summary.Calls, t.failed+summary.Failed
	t.attemptsPerCall = max(t.attemptsPerCall, float64(meter.Attempts()-attemptsBefore)/float64(summary.Calls))
	return nil
}
