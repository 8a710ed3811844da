package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
	"github.com/outrigger/outrigger/tests/round"
)

// A demo is one run: the script acts on it while a display watches.
type demo struct {
	options
	cluster *etcdtest.Cluster
	gauge   *load.Gauge
	runs    []*load.Run // one for each contender
	began   time.Time

	mu     sync.Mutex     // guards the fields below
	rounds []round.Record // one for each fault so far
	events []event
}

// An event is a step of the script, in words.
type event struct {
	at   time.Duration
	text string
}

func runDemo(ctx context.Context, opts options, out io.Writer) (err error) {
	d := &demo{options: opts}
	fmt.Fprintf(out, "Starting 3 etcd members on loopback. This takes about %.0f s.\n", d.planned().Seconds())
	fmt.Fprintf(out, "Each client: 100 Get/s, 50 Put/s, 50 compare-and-swap/s, %.0f s deadlines,\n", load.StandardDeadline.Seconds())
	fmt.Fprint(out, "ten 5 s leases, and a watch that starts on each member.\n\n")
	if d.cluster, err = etcdtest.Start(ctx, etcdtest.Config{Size: 3}); err != nil {
		return err
	}
	defer d.cluster.Close()
	if d.gauge, err = load.StartGauge(d.cluster); err != nil {
		return err
	}
	defer d.gauge.Close()
	for _, c := range opts.contenders {
		run, err := c.Start(ctx, clientv3.Config{Endpoints: d.cluster.Endpoints(), Logger: zap.NewNop()}, load.Config{})
		if err != nil {
			return fmt.Errorf("%s: %w", c.Name, err)
		}
		defer run.Close()
		d.runs = append(d.runs, run)
	}

	d.began = time.Now()
	stopShowing := show(d, out)
	err = d.play(ctx)
	stopShowing()
	if err != nil {
		return err
	}
	printTable(out, d)
	return d.verify(ctx, out)
}

// planned estimates the length of the script, allowing a second for each heal.
func (d *demo) planned() time.Duration {
	return time.Duration(len(d.faults)) * (round.LeadIn + d.hold + time.Second + round.Recovery)
}

func (d *demo) play(ctx context.Context) error {
	for i, fault := range d.faults {
		script := round.Timed(fault.Inject, d.hold)
		script.Progress = func(r round.Record) { d.record(i, r) }
		if _, err := script.Play(ctx, d.cluster); err != nil {
			return fmt.Errorf("%s: %w", fault.Name, err)
		}
	}
	d.announce("waiting for the last calls")
	for _, run := range d.runs {
		defer context.AfterFunc(ctx, run.Close)()
	}
	load.StopAll(d.runs...)
	d.announce("done")
	return ctx.Err()
}

// record keeps the progress of round i, and announces the stage that has begun.
func (d *demo) record(i int, r round.Record) {
	d.mu.Lock()
	d.rounds = append(d.rounds[:i], r)
	d.mu.Unlock()
	switch {
	case !r.End.IsZero():
	case !r.Healed.IsZero():
		d.announce("all members healthy")
	case !r.Healing.IsZero():
		d.announce("healing")
	case !r.Injected.IsZero():
		d.announce(d.faults[i].Description)
	}
}

func (d *demo) verify(ctx context.Context, out io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for i, c := range d.contenders {
		if err := d.runs[i].Verify(ctx, d.cluster.Admin(), c.NotApplied); err != nil {
			return fmt.Errorf("checking the writes of %s: %w", c.Name, err)
		}
	}
	fmt.Fprintln(out, "Checked from key versions: no write applied twice, no acknowledged write lost,\nno event lost or repeated.")
	return nil
}

func (d *demo) announce(text string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.events = append(d.events, event{time.Since(d.began), text})
}

func (d *demo) progress() ([]round.Record, []event) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.rounds), slices.Clone(d.events)
}
