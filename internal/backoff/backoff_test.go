package backoff

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestDelayDoublesUpToItsLimit(t *testing.T) {
	var last time.Duration
	for repeats, want := range []time.Duration{3, 6, 12, 20, 20} {
		last = Next(last, 3, 20)
		assert.Equal(t, want, Delay(3, 20, repeats))
		assert.Equal(t, want, last)
	}
	assert.Equal(t, time.Second, Delay(time.Second, time.Hour, -1))
	assert.Equal(t, time.Hour, Delay(time.Second, time.Hour, math.MaxInt))
	assert.Equal(t, time.Second, Next(0, time.Hour, time.Second))
}

func TestJitterFillsItsRange(t *testing.T) {
	low, high := time.Hour, time.Duration(0)
	for range 10_000 {
		d := Jitter(time.Second, 0.25)
		low, high = min(low, d), max(high, d)
	}
	assert.InDelta(t, 755*time.Millisecond, low, float64(5*time.Millisecond))
	assert.InDelta(t, 1245*time.Millisecond, high, float64(5*time.Millisecond))
}

func TestDecayingHalves(t *testing.T) {
	d := Decaying{Value: 8, Set: time.Unix(0, 0)}
	for seconds, want := range map[int64]time.Duration{-5: 8, 0: 8, 2: 2, 1000: 0} {
		assert.Equal(t, want, d.At(time.Unix(seconds, 0), time.Second))
	}
}
