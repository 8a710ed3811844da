package main

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A race compares the closed-loop throughput of several teams of callers. They take short
// turns in random order, so that the machine's noise falls on all alike.
type race struct {
	// turn is how long a team runs in each round.
	turn time.Duration
	// rounds and duration are the least that the race lasts.
	rounds   int
	duration time.Duration
}

// A team has the call that each of its callers repeats.
type team []func() error

func newTeam(callers int, prepare func(caller int) func() error) (t team) {
	for caller := range callers {
		t = append(t, prepare(caller))
	}
	return t
}

// run returns the first team's median calls per second, and each one's median ratio to it within a round.
func (r race) run(teams ...team) (rate float64, ratios []float64) {
	var baseline []float64
	paired := make([][]float64, len(teams))
	for end := time.Now().Add(r.duration); len(baseline) < r.rounds || time.Now().Before(end); {
		rates := make([]float64, len(teams))
		for _, i := range rand.Perm(len(teams)) {
			rates[i] = teams[i].rate(r.turn)
		}
		baseline = append(baseline, rates[0])
		for i := range rates {
			paired[i] = append(paired[i], rates[i]/rates[0])
		}
	}
	for _, own := range paired {
		ratios = append(ratios, median(own))
	}
	return median(baseline), ratios
}

func (t team) rate(turn time.Duration) float64 {
	var calls atomic.Int64
	var running sync.WaitGroup
	failed, fail := context.WithCancelCause(context.Background())
	defer fail(nil)
	start := time.Now()
	for _, call := range t {
		running.Go(func() {
			for ; time.Since(start) < turn; calls.Add(1) {
				if err := call(); err != nil {
					fail(err)
				}
			}
		})
	}
	running.Wait()
	check(context.Cause(failed))
	return float64(calls.Load()) / time.Since(start).Seconds()
}

// median returns the middle of values, which must not be empty.
func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
