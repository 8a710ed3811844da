// Package wait has the waits and timers that several packages need.
package wait

import (
	"context"
	"time"
)

// For waits for d, or until ctx ends. It returns ctx's error.
func For(ctx context.Context, d time.Duration) error {
	if d > 0 {
		select {
		case <-ctx.Done():
		case <-time.After(d):
		}
	}
	return ctx.Err()
}

// Timer returns a timer for f that is not running.
func Timer(f func()) *time.Timer {
	t := time.AfterFunc(time.Hour, f)
	t.Stop()
	return t
}

// Recheck calls check after d, and then after each wait that it returns, until that is
// not positive or the timer is stopped. A check may be running as it stops, so it must
// itself return 0 once its purpose is gone.
func Recheck(d time.Duration, check func() time.Duration) *time.Timer {
	var t *time.Timer
	t = Timer(func() {
		if next := check(); next > 0 {
			t.Reset(next)
		}
	})
	t.Reset(d)
	return t
}
