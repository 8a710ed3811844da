package load

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// Stats describes a set of calls. Durations cover failed and pending calls too.
type Stats struct {
	Calls, Failed, Pending int
	// Errors has the error of each failed call.
	Errors       []error
	P99, Slowest time.Duration
}

// A Summary describes a set of calls as a whole and by kind.
type Summary struct {
	Stats
	Get, Put, Swap Stats
}

// Summarize describes calls.
func Summarize(calls []Call) Summary {
	return Summary{Stats: statsOf(calls, Get, Put, Swap), Get: statsOf(calls, Get), Put: statsOf(calls, Put), Swap: statsOf(calls, Swap)}
}

func statsOf(calls []Call, kinds ...Kind) (s Stats) {
	var durations []time.Duration
	for _, call := range calls {
		if !slices.Contains(kinds, call.Kind) {
			continue
		}
		durations = append(durations, call.Duration)
		if call.Pending {
			s.Pending++
		}
		if call.Err != nil {
			s.Errors = append(s.Errors, call.Err)
		}
	}
	s.Calls, s.Failed = len(durations), len(s.Errors)
	if s.Calls > 0 {
		slices.Sort(durations)
		percentile := func(p int) time.Duration { return durations[(s.Calls*p+99)/100-1] }
		s.P99, s.Slowest = percentile(99), percentile(100)
	}
	return s
}

// String returns one line, with a count for each distinct error.
func (s Stats) String() string {
	const precision = 100 * time.Microsecond
	var line strings.Builder
	fmt.Fprintf(&line, "%d calls, %d failed, p99 %v, slowest %v", s.Calls, s.Failed, s.P99.Round(precision), s.Slowest.Round(precision))
	counts := map[string]int{}
	for _, err := range s.Errors {
		counts[err.Error()]++
	}
	for _, text := range slices.Sorted(maps.Keys(counts)) {
		fmt.Fprintf(&line, "; %d × %q", counts[text], text)
	}
	return line.String()
}

// String returns one line per kind.
func (s Summary) String() string {
	return fmt.Sprintf("Get:  %v\nPut:  %v\nSwap: %v", s.Get, s.Put, s.Swap)
}
