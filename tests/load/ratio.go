package load

import (
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Race compares the closed-loop throughput of several contenders. They take short turns
// in random order, so that the machine's noise falls on all alike.
type Race struct {
	Callers int
	// Turn is how long a contender runs in each round.
	Turn time.Duration
	// Rounds and Duration are the least that the race lasts.
	Rounds   int
	Duration time.Duration
}

// Run returns the first contender's median calls per second, and each one's median
// ratio to it within a round.
func (r Race) Run(contenders ...func(caller int)) (rate float64, ratios []float64) {
	var baseline []float64
	paired := make([][]float64, len(contenders))
	for end := time.Now().Add(r.Duration); len(baseline) < r.Rounds || time.Now().Before(end); {
		rates := make([]float64, len(contenders))
		for _, i := range rand.Perm(len(contenders)) {
			rates[i] = r.rate(contenders[i])
		}
		baseline = append(baseline, rates[0])
		for i := range rates {
			paired[i] = append(paired[i], rates[i]/rates[0])
		}
	}
	for _, own := range paired {
		ratios = append(ratios, Median(own))
	}
	return Median(baseline), ratios
}

func (r Race) rate(call func(int)) float64 {
	var calls atomic.Int64
	var running sync.WaitGroup
	start := time.Now()
	for caller := range r.Callers {
		running.Go(func() {
			for ; time.Since(start) < r.Turn; calls.Add(1) {
				call(caller)
			}
		})
	}
	running.Wait()
	return float64(calls.Load()) / time.Since(start).Seconds()
}

// ThroughputRatio is the result of a [Race] of one against other.
func ThroughputRatio(callers int, one, other func(caller int)) float64 {
	_, ratios := Race{Callers: callers, Turn: time.Duration(30+5*callers) * time.Millisecond, Rounds: 41}.Run(other, one)
	return ratios[1]
}

// Median returns the middle of values, which must not be empty.
func Median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
