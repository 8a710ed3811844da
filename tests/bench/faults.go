package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/internal/wait"
	"github.com/outrigger/outrigger/tests/load"
)

const (
	// leadIn and recovery are the healthy time before and after each fault.
	leadIn, recovery = time.Second, 2 * time.Second
	// patience turns a hang into an error.
	patience = time.Minute
	// ballastMB is the data that makes a defragmentation take a while.
	ballastMB = 100
	// charted is the fault that chartFile shows.
	charted, chartFile = "follower frozen (SIGSTOP)", "failover.svg"
)

// An ordeal is something that a cluster goes through.
type ordeal struct {
	name string
	// prepare, if set, runs before the clients come. inflict returns when it is time to heal.
	prepare, inflict func(context.Context, *etcdtest.Cluster) error
}

func catalogued(fault etcdtest.Fault, hold time.Duration) ordeal {
	return ordeal{name: fault.Description, inflict: func(ctx context.Context, c *etcdtest.Cluster) error {
		end := time.Now().Add(hold)
		if _, err := fault.Inject(ctx, c); err != nil {
			return err
		}
		return wait.For(ctx, time.Until(end))
	}}
}

// A round is the timing of an ordeal, with the healthy time around it.
type round struct{ start, injected, healed, end time.Time }

func (o ordeal) play(ctx context.Context, c *etcdtest.Cluster) (r round, err error) {
	r.start = time.Now()
	if err := wait.For(ctx, leadIn); err != nil {
		return r, err
	}
	r.injected = time.Now()
	if err := o.inflict(ctx, c); err != nil {
		return r, err
	}
	r.healed = time.Now()
	if err := c.Heal(ctx); err != nil {
		return r, err
	}
	err = wait.For(ctx, recovery)
	r.end = time.Now()
	return r, err
}

func restartInTurn(ctx context.Context, c *etcdtest.Cluster) error {
	for _, m := range c.Members() {
		if err := errors.Join(m.Stop(ctx), wait.For(ctx, time.Second), c.Heal(ctx), wait.For(ctx, time.Second)); err != nil {
			return err
		}
	}
	return nil
}

func addBallast(ctx context.Context, c *etcdtest.Cluster) error {
	ctx, cancel := context.WithTimeout(ctx, 2*patience)
	defer cancel()
	megabyte := strings.Repeat("x", 1<<20)
	for i := range ballastMB {
		if _, err := c.Admin().Put(ctx, fmt.Sprint("ballast/", i), megabyte); err != nil {
			return fmt.Errorf("add ballast: %w", err)
		}
	}
	return nil
}

func defragmentInTurn(ctx context.Context, c *etcdtest.Cluster) error {
	ctx, cancel := context.WithTimeout(ctx, 2*patience)
	defer cancel()
	for _, m := range c.Members() {
		if _, err := c.Admin().Defragment(ctx, m.DirectEndpoint()); err != nil {
			return fmt.Errorf("defragment %s: %w", m, err)
		}
		if err := errors.Join(c.WaitHealthy(ctx), wait.For(ctx, time.Second)); err != nil {
			return err
		}
	}
	return nil
}

// An outcome is how one contender fared in a round, or in all of them.
type outcome struct {
	name       string
	calls      []load.Call
	watchLag   time.Duration
	leasesLost int
}

func (o *outcome) add(more outcome) {
	o.name, o.calls = more.name, append(o.calls, more.calls...)
	o.watchLag, o.leasesLost = max(o.watchLag, more.watchLag), o.leasesLost+more.leasesLost
}

// The places of the contenders among a round's outcomes.
const stockPlace, tunedPlace, outriggerPlace, places = 0, 1, 2, 3

func measureFaults(ctx context.Context, opts options, p *page) error {
	c, err := etcdtest.Start(ctx, etcdtest.Config{})
	if err != nil {
		return err
	}
	defer c.Close()
	var ordeals []ordeal
	for _, fault := range etcdtest.Faults() {
		ordeals = append(ordeals, catalogued(fault, opts.hold))
	}
	// The ballast comes last, as it would slow every restart.
	ordeals = append(ordeals, ordeal{name: "rolling restart", inflict: restartInTurn},
		ordeal{name: fmt.Sprintf("each member defragmented, with %d MB", ballastMB), prepare: addBallast, inflict: defragmentInTurn})

	p.printf("\n![Latency of each client over time: %s](%s)\n\n", charted, chartFile)
	p.printf("The clients run side by side, new for each fault of %v. Each makes 200 calls a second with 5 s deadlines, "+
		"holds ten 5 s leases, and has a watch that starts on each member. Times are in ms. "+
		"The gap is the longest time that no member served a read, and the stall is the slowest call. "+
		"An event that has not come when the round ends counts with the time so far, even if its watch was closed, as require-leader may do. "+
		"Outrigger's writes and events are checked against the store's history. "+
		"A leader that wakes from a freeze may revoke any client's leases; see [streams](../streams.md).\n", opts.hold)
	p.table("Fault", "Gap", "Client", "Failed calls", "p99", "Worst stall", "Watch lag", "Leases lost")
	var sums [places]outcome
	for _, o := range ordeals {
		r, gap, outcomes, err := o.compare(ctx, c)
		if err != nil {
			return fmt.Errorf("%s: %w", o.name, err)
		}
		lead := []any{o.name, gap.Milliseconds()}
		for i, out := range outcomes {
			s := load.Summarize(out.calls)
			p.row(append(lead, out.name, s.Failed, s.P99.Milliseconds(), s.Slowest.Milliseconds(), out.watchLag.Milliseconds(), out.leasesLost)...)
			lead = []any{"", ""}
			sums[i].add(out)
		}
		if o.name == charted {
			if err := os.WriteFile(filepath.Join(opts.out, chartFile), chart(o.name, r, outcomes[:]), 0o644); err != nil {
				return err
			}
		}
	}
	printSums(p, sums)
	return nil
}

func printSums(p *page, sums [places]outcome) {
	const factor = 50
	tunedFailed := load.Summarize(sums[tunedPlace].calls).Failed
	p.printf("\n## All faults together\n\nOutrigger may fail at most 1/%d as many calls as tuned clientv3, which here is %d.\n", factor, tunedFailed/factor)
	p.table("Client", "Calls", "Failed calls", "p99", "Worst stall", "Worst watch lag", "Leases lost")
	for i, sum := range sums {
		s := load.Summarize(sum.calls)
		p.row(sum.name, s.Calls, p.judge(i != outriggerPlace || s.Failed*factor <= tunedFailed, "%d", s.Failed),
			s.P99.Milliseconds(), s.Slowest.Milliseconds(), sum.watchLag.Milliseconds(), sum.leasesLost)
	}
}

// compare plays the ordeal to new clients, so that none carries a backoff or a moved watch over from the last.
func (o ordeal) compare(ctx context.Context, c *etcdtest.Cluster) (r round, gap time.Duration, outcomes [places]outcome, err error) {
	if o.prepare != nil {
		if err := o.prepare(ctx, c); err != nil {
			return r, 0, outcomes, err
		}
	}
	gauge, err := load.StartGauge(c)
	if err != nil {
		return r, 0, outcomes, err
	}
	defer gauge.Close()
	var runs [places]*load.Run
	for i, who := range [places]contender{stockPlace: stock(), tunedPlace: tuned(), outriggerPlace: outrigger()} {
		connect := func() (*clientv3.Client, error) { return who.connect(relayed(c)) }
		cli, err := connect()
		if err != nil {
			return r, 0, outcomes, err
		}
		defer cli.Close()
		setUp, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		if runs[i], err = load.Start(setUp, cli, load.Config{}); err != nil {
			return r, 0, outcomes, err
		}
		defer runs[i].Close()
		if err := runs[i].WatchEveryMember(setUp, len(c.Members()), connect); err != nil {
			return r, 0, outcomes, err
		}
		outcomes[i].name = who.name
	}
	if r, err = o.play(ctx, c); err != nil {
		return r, 0, outcomes, err
	}
	var stopping sync.WaitGroup
	for _, run := range runs {
		stopping.Go(run.Stop)
	}
	stopping.Wait()
	err = verify(ctx, c, runs[outriggerPlace])
	for i, run := range runs {
		out := &outcomes[i]
		out.calls, out.watchLag, out.leasesLost = run.Calls(r.start, r.end), run.WatchLag(r.start, r.end), run.LeasesLost(r.start, time.Time{})
	}
	return r, gauge.Gap(r.start, r.end), outcomes, err
}
