package checker

import (
	"errors"
	"time"

	"github.com/outrigger/outrigger/tests/clock"
)

// clockKinds strike the members and this process, which runs the holders of the locks.
func clockKinds() map[string]func(nemesis) error {
	return map[string]func(nemesis) error{
		"clocks jump": func(n nemesis) error {
			return n.skewClocks(1, func() clock.Skew { return clock.Skew{Jump: n.jump()} })
		},
		"clocks strobe": func(n nemesis) error {
			return n.skewClocks(100, func() clock.Skew { return clock.Skew{Jump: n.jump()} })
		},
		// Any two clocks stay within the 5% that a hold's context allows for.
		"clocks drift": func(n nemesis) error {
			return n.skewClocks(1, func() clock.Skew { return clock.Skew{Drift: 0.024 * n.sign()} })
		},
		"clocks race": func(n nemesis) error {
			n.leasesUnsound.Store(new(time.Now().Add(time.Hour)))
			defer func() { n.leasesUnsound.Store(new(time.Now())) }()
			return n.skewClocks(1, func() clock.Skew { return clock.Skew{Drift: []float64{-0.5, 0, 2}[n.random.IntN(3)]} })
		},
	}
}

func (n nemesis) sign() float64 { return float64(2*n.random.IntN(2) - 1) }

// jump is from 4 ms to 4 minutes, either way.
func (n nemesis) jump() time.Duration {
	return time.Duration(n.sign()) * 4 * time.Millisecond << n.random.IntN(17)
}

// skewClocks gives each clock a new skew, the given number of times in about 3 s. Half the
// time a member is cut off meanwhile, so that leases run out and elections are held.
func (n nemesis) skewClocks(times int, draw func() clock.Skew) (err error) {
	if n.random.IntN(2) == 0 {
		n.members[0].Isolate()
	}
	for range times {
		err = errors.Join(err, clock.Set(n.cfg.Clock, draw()))
		for _, m := range n.members {
			err = errors.Join(err, clock.Set(clock.MemberFile(n.cfg.Clock, m.Name), draw()))
		}
		err = errors.Join(err, n.hold(2500*time.Millisecond/time.Duration(times), 3500*time.Millisecond/time.Duration(times)))
	}
	for _, m := range n.members {
		err = errors.Join(err, clock.Set(clock.MemberFile(n.cfg.Clock, m.Name), clock.Skew{}))
	}
	return errors.Join(err, clock.Set(n.cfg.Clock, clock.Skew{}))
}
