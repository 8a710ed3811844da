// Package round plays one fault on a test cluster: healthy time, the fault, the heal, and
// healthy time again. The tests, the checker, the benchmark and the demo all use it.
package round

import (
	"context"
	"time"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/internal/wait"
)

// The healthy time before and after the fault of a [Timed] script.
const (
	LeadIn   = time.Second
	Recovery = 2 * time.Second
)

// A Record says when each stage of a round began. Moments still to come are zero.
type Record struct {
	Start, Injected, Healing, Healed, End time.Time
	// Victim is the member that the fault hit, if there is just one.
	Victim *etcdtest.Member
}

// A Fault breaks a cluster, as [etcdtest.Fault.Inject] does.
type Fault func(context.Context, *etcdtest.Cluster) (victim *etcdtest.Member, err error)

// A Wait returns when its stage of the round is over.
type Wait func(context.Context, Record) error

// A Script is a fault and the waits around it. All but Inject may be nil.
type Script struct {
	Inject                Fault
	Before, During, After Wait
	// Progress receives the record each time that it gains a moment.
	Progress func(Record)
}

// Timed holds a fault until hold has passed since its injection began.
func Timed(inject Fault, hold time.Duration) Script {
	return Script{
		Inject: inject,
		Before: func(ctx context.Context, _ Record) error { return wait.For(ctx, LeadIn) },
		During: func(ctx context.Context, r Record) error { return wait.For(ctx, hold-time.Since(r.Injected)) },
		After:  func(ctx context.Context, r Record) error { return wait.For(ctx, Recovery-time.Since(r.Healed)) },
	}
}

// Play runs the script. If a stage fails, the cluster stays as it is.
func (s Script) Play(ctx context.Context, c *etcdtest.Cluster) (r Record, err error) {
	inject := func(ctx context.Context, _ Record) (err error) {
		r.Victim, err = s.Inject(ctx, c)
		return err
	}
	heal := func(ctx context.Context, _ Record) error { return c.Heal(ctx) }
	for _, stage := range []struct {
		began *time.Time
		run   Wait
	}{{&r.Start, s.Before}, {&r.Injected, inject}, {nil, s.During}, {&r.Healing, heal}, {&r.Healed, s.After}, {&r.End, nil}} {
		if stage.began != nil {
			*stage.began = time.Now()
			s.report(r)
		}
		if stage.run == nil {
			continue
		}
		if err := stage.run(ctx, r); err != nil {
			return r, err
		}
	}
	return r, nil
}

func (s Script) report(r Record) {
	if s.Progress != nil {
		s.Progress(r)
	}
}
