// Package heavy holds the tests whose imports must stay out of the library's go.mod. It is a
// module of its own: run it with "go -C tests/heavy test ./...".
package heavy

import (
	"context"
	"testing"
	"time"
)

// patience bounds every wait for a condition. It is far above any normal duration.
const patience = time.Minute

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// must unwraps the result of a call that the test cannot go on without.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
