package clock

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestClockJumpsAndDrifts(t *testing.T) {
	if !Skewable() {
		t.Skip("needs the overlay")
	}
	path := filepath.Join(t.TempDir(), "clock")
	require.NoError(t, Set(path, Skew{}))
	require.NoError(t, Follow(path))

	before := time.Now()
	require.NoError(t, Set(path, Skew{Jump: -time.Hour}))
	require.InDelta(t, -60, time.Now().Round(0).Sub(before.Round(0)).Minutes(), 1, "the time of day")
	require.InDelta(t, 0, time.Since(before).Minutes(), 1, "the monotonic clock")

	// At this rate, the timer would outlast the test if it kept true time.
	require.NoError(t, Set(path, Skew{Drift: 1e5}))
	<-time.After(time.Hour)
	require.GreaterOrEqual(t, time.Since(before), time.Hour)
	require.NoError(t, Set(path, Skew{}))
}
