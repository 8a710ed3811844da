// Package wait sleeps no longer than a context lives.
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
