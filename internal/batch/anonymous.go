package batch

import (
	"context"
	"slices"
	"sync"
)

// anonymousContext is the context of a request that callers share. It has no values, and
// notes which it is asked for. Credentials that find no user in it may fall back on one with
// more rights, so a caller who would have given another answer must not take the reply.
type anonymousContext struct {
	context.Context

	mu   sync.Mutex
	keys []any
}

func (a *anonymousContext) Value(key any) any {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.keys = append(a.keys, key)
	return nil
}

func (a *anonymousContext) consulted() []any {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clip(a.keys)
}

func holdsAny(ctx context.Context, keys []any) bool {
	return slices.ContainsFunc(keys, func(key any) bool { return ctx.Value(key) != nil })
}
