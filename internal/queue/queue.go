// Package queue hands things to users' code, such as hooks and loggers, which may block.
package queue

import "sync"

// Queue delivers items in order, on a goroutine that it has only while there are some.
type Queue[T any] struct {
	// Limit is how many items may wait. Further ones are dropped.
	Limit int
	// Start runs its argument on another goroutine.
	Start   func(drain func())
	Deliver func(T)
	// Dropped, if set, is told how many were dropped.
	Dropped func(count int)

	// mu guards the fields below.
	mu       sync.Mutex
	items    []T
	dropped  int
	draining bool
}

// Add never waits for a delivery.
func (q *Queue[T]) Add(item T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.items) >= q.Limit {
		q.dropped++
		return
	}
	q.items = append(q.items, item)
	if !q.draining {
		q.draining = true
		q.Start(q.drain)
	}
}

func (q *Queue[T]) drain() {
	for {
		q.mu.Lock()
		items, dropped := q.items, q.dropped
		q.items, q.dropped, q.draining = nil, 0, len(items) > 0
		q.mu.Unlock()
		if len(items) == 0 {
			return
		}
		for _, item := range items {
			q.Deliver(item)
		}
		if dropped > 0 && q.Dropped != nil {
			q.Dropped(dropped)
		}
	}
}
