package load

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// ThroughputRatio is the median, over interleaved rounds, of one's calls to the other's.
func ThroughputRatio(callers int, one, other func(caller int)) float64 {
	count := func(call func(int)) float64 {
		var calls atomic.Int64
		var running sync.WaitGroup
		start := time.Now()
		for caller := range callers {
			running.Go(func() {
				for ; time.Since(start) < time.Duration(30+5*callers)*time.Millisecond; calls.Add(1) {
					call(caller)
				}
			})
		}
		running.Wait()
		return float64(calls.Load()) / time.Since(start).Seconds()
	}
	var ratios []float64
	for range 41 {
		ratios = append(ratios, count(one)/count(other))
	}
	slices.Sort(ratios)
	return ratios[len(ratios)/2]
}
