package lock

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestValidityAllowsForDrift(t *testing.T) {
	sent := time.Now()
	require.Equal(t, 9490*time.Millisecond, validUntil(sent, 10*time.Second).Sub(sent))
}

func TestTenureEndsAtItsLatestExtension(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tenure := newTenure(t.Context())
		derived, cancel := context.WithCancel(tenure)
		defer cancel()
		time.Sleep(time.Hour)
		require.NoError(t, tenure.Err(), "it has not begun")

		start := time.Now()
		for _, d := range []time.Duration{time.Second, 3 * time.Second, 2 * time.Second} {
			tenure.extend(start.Add(d))
		}
		<-derived.Done()
		require.Equal(t, 3*time.Second, time.Since(start))
		require.ErrorIs(t, context.Cause(derived), ErrExpired)

		tenure.extend(start.Add(time.Hour))
		tenure.end(ErrReleased)
		require.ErrorIs(t, context.Cause(tenure), ErrExpired)
	})
}

func TestTenureEndsEvenIfItsTimerIsLate(t *testing.T) {
	for name, ended := range map[string]func(*tenure) bool{
		"Err":    func(t *tenure) bool { return t.Err() != nil },
		"Done":   func(t *tenure) bool { t.Done(); return t.Context.Err() != nil },
		"Cause":  func(t *tenure) bool { return context.Cause(t) != nil },
		"extend": func(t *tenure) bool { t.extend(time.Now().Add(time.Hour)); return t.Err() != nil },
	} {
		synctest.Test(t, func(t *testing.T) {
			tenure := newTenure(t.Context())
			tenure.extend(time.Now().Add(time.Second))
			tenure.timer.Stop()
			time.Sleep(time.Second)
			require.True(t, ended(tenure), name)
			require.ErrorIs(t, context.Cause(tenure), ErrExpired, name)
		})
	}
}

func TestTenureEndsWithItsLease(t *testing.T) {
	lease, end := context.WithCancelCause(t.Context())
	tenure := newTenure(lease)
	end(ErrLost)
	require.ErrorIs(t, context.Cause(tenure), ErrLost)
}
