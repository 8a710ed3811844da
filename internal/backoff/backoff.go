// Package backoff is the library's one way to lengthen a wait, and its one source of jitter.
package backoff

import (
	"math/rand/v2"
	"time"
)

// Delay is first, doubled once for each repeat, up to limit.
func Delay(first, limit time.Duration, repeats int) time.Duration {
	repeats = max(repeats, 0)
	if first > limit>>repeats {
		return limit
	}
	return first << repeats
}

// Next is the delay that follows last, which is 0 if there was none.
func Next(last, first, limit time.Duration) time.Duration {
	return max(Delay(last, limit, 1), min(first, limit))
}

// Jitter varies d evenly by up to the given fraction either way, so that clients do not act in step.
func Jitter(d time.Duration, fraction float64) time.Duration {
	return d + time.Duration(float64(d)*fraction*(2*rand.Float64()-1))
}

// Within is any time up to window.
func Within(window time.Duration) time.Duration { return Jitter(window/2, 1) }

// Decaying is a duration that has been halving since it was set.
type Decaying struct {
	Value time.Duration
	Set   time.Time
}

// At returns what is left of it.
func (d Decaying) At(now time.Time, halfLife time.Duration) time.Duration {
	return d.Value >> (max(now.Sub(d.Set), 0) / halfLife)
}
