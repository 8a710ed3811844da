package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/internal/wait"
	"github.com/outrigger/outrigger/tests/load"
)

// The healthy time before and after each fault.
const leadIn, recovery = time.Second, 2 * time.Second

// A round is one fault with the healthy time around it. Calls count toward the
// round in which they start. Moments still to come are zero.
type round struct {
	fault                        etcdtest.Fault
	start, injected, healed, end time.Time
}

// A demo is one run: the script acts on it while a display watches.
type demo struct {
	options
	cluster *etcdtest.Cluster
	gauge   *load.Gauge
	runners []*runner
	began   time.Time

	mu     sync.Mutex // guards the fields below
	rounds []round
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
	fmt.Fprintf(out, "Each client: 100 Get/s, 50 Put/s, 50 compare-and-swap/s, %.0f s deadlines,\n", deadline.Seconds())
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
		r, err := c.start(ctx, d.cluster.Endpoints())
		if err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		defer r.close()
		d.runners = append(d.runners, r)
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
	return time.Duration(len(d.faults)) * (leadIn + d.hold + time.Second + recovery)
}

func (d *demo) play(ctx context.Context) error {
	for _, fault := range d.faults {
		if err := d.playRound(ctx, fault); err != nil {
			return fmt.Errorf("%s: %w", fault.Name, err)
		}
	}
	d.announce("waiting for the last calls")
	var stopping sync.WaitGroup
	for _, r := range d.runners {
		defer context.AfterFunc(ctx, r.load.Close)()
		stopping.Go(r.load.Stop)
	}
	stopping.Wait()
	d.announce("done")
	return ctx.Err()
}

func (d *demo) playRound(ctx context.Context, fault etcdtest.Fault) error {
	d.mu.Lock()
	d.rounds = append(d.rounds, round{fault: fault, start: time.Now()})
	r := &d.rounds[len(d.rounds)-1]
	d.mu.Unlock()
	if err := wait.For(ctx, leadIn); err != nil {
		return err
	}

	d.stamp(&r.injected)
	d.announce(fault.Description)
	if _, err := fault.Inject(ctx, d.cluster); err != nil {
		return err
	}
	if err := wait.For(ctx, d.hold-time.Since(r.injected)); err != nil {
		return err
	}

	d.stamp(&r.healed)
	d.announce("healing")
	if err := d.cluster.Heal(ctx); err != nil {
		return err
	}
	d.announce("all members healthy")
	defer d.stamp(&r.end)
	return wait.For(ctx, recovery)
}

func (d *demo) verify(ctx context.Context, out io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for _, r := range d.runners {
		if err := r.load.Verify(ctx, d.cluster.Admin(), r.notApplied); err != nil {
			return fmt.Errorf("checking the writes of %s: %w", r.name, err)
		}
	}
	fmt.Fprintln(out, "Checked from key versions: no write applied twice, no acknowledged write lost,\nno event lost or repeated.")
	return nil
}

func (d *demo) stamp(moment *time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	*moment = time.Now()
}

func (d *demo) announce(text string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.events = append(d.events, event{time.Since(d.began), text})
}

func (d *demo) progress() ([]round, []event) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.rounds), slices.Clone(d.events)
}
