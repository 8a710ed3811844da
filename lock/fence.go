package lock

import (
	"fmt"
	"sync"
)

// Token is a fencing token. Of two holders of one lock, the later has the higher.
// Tokens of different locks say nothing of each other.
type Token int64

// Fence guards a resource outside etcd, in the process that owns the resource. Its zero
// value has seen no token. If the resource outlives the process, store the token with
// each change, and pass the last to [Fence.Do] once at the start.
type Fence struct {
	mu      sync.Mutex
	highest Token
}

// Do runs f unless a higher token has been seen, and returns its error or
// [ErrStaleToken]. Calls run one at a time, so that none is overtaken after its check.
func (fence *Fence) Do(token Token, f func() error) error {
	fence.mu.Lock()
	defer fence.mu.Unlock()
	if token < fence.highest {
		return fmt.Errorf("%w: %d is below %d", ErrStaleToken, token, fence.highest)
	}
	fence.highest = token
	return f()
}
