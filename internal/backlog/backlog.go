// Package backlog bounds the memory of watch channels that are read slowly or not at all.
// clientv3 keeps all their events. Here a watch that is too far behind lets go of further
// ones, and asks etcd for them again once its reader has caught up.
package backlog

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// maxPerWatch and maxTotal bound the bytes that wait for one reader, and for all of a client's.
	maxPerWatch, maxTotal = 32 << 20, 48 << 20
	// minPerWatch may wait whatever the total, so that others' backlogs do not stop a watch that keeps up.
	minPerWatch = 16 << 10
	// eventOverhead is about what an event takes in memory beside its keys and values.
	eventOverhead = 256
)

type watcher struct {
	clientv3.Watcher
	closing context.Context
	close   context.CancelFunc
	// total is the size of all backlogs.
	total atomic.Int64

	// mu puts the start of each watch's goroutine before the wait for them all.
	mu      sync.Mutex
	running sync.WaitGroup
}

// Limit returns a watcher that acts as the given one does, in bounded memory.
func Limit(inner clientv3.Watcher) clientv3.Watcher {
	w := &watcher{Watcher: inner}
	w.closing, w.close = context.WithCancel(context.Background())
	return w
}

func (w *watcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	r := &relay{watcher: w, ctx: ctx, key: key, opts: slices.Clone(opts), out: make(chan clientv3.WatchResponse, 1)}
	r.source = r.open()
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closing.Err() != nil {
		r.source.cancel()
		return r.source.responses
	}
	w.running.Go(r.run)
	return r.out
}

func (w *watcher) Close() error {
	w.mu.Lock()
	w.close()
	w.mu.Unlock()
	err := w.Watcher.Close()
	w.running.Wait()
	return err
}

// source is one watch of the inner watcher.
type source struct {
	responses clientv3.WatchChan
	cancel    context.CancelFunc
}

// held is a response that waits for the reader, who may change it.
type held struct {
	resp clientv3.WatchResponse
	size int64
}

// relay is one caller's watch. All of it belongs to the goroutine that runs it.
type relay struct {
	*watcher
	ctx  context.Context
	key  string
	opts []clientv3.OpOption
	out  chan clientv3.WatchResponse

	// source has no channel once it has ended. next is set while its successor is being opened.
	source source
	next   chan source

	waiting []held
	size    int64
	// paused is set from the first response that was let go until the source has it again. resumeAt is its revision.
	paused, resuming bool
	resumeAt         int64
}

func (r *relay) open(extra ...clientv3.OpOption) source {
	ctx, cancel := context.WithCancel(r.ctx)
	return source{r.Watcher.Watch(ctx, r.key, slices.Concat(r.opts, extra)...), cancel}
}

// replaceSource does not wait, since an unread source would fill up meanwhile.
func (r *relay) replaceSource(extra ...clientv3.OpOption) {
	next := make(chan source, 1)
	r.next = next
	go func() { next <- r.open(extra...) }() // run takes it, at the latest as it ends
}

func (r *relay) run() {
	defer r.end()
	for r.source.responses != nil || len(r.waiting) > 0 {
		if len(r.waiting) == 0 && !r.paused {
			// The reader keeps up. The source closes with the context and with the watcher.
			resp, open := <-r.source.responses
			r.take(resp, open)
		} else if !r.step() {
			return
		}
	}
}

// step waits for the reader and the source at once. It returns false when the watch is cancelled.
func (r *relay) step() bool {
	var out chan<- clientv3.WatchResponse
	var first held
	if len(r.waiting) > 0 {
		out, first = r.out, r.waiting[0]
	} else if r.next == nil {
		r.resuming = true
		// At exactly a compacted revision, etcd silently omits previous values, and old releases deletions.
		r.replaceSource(clientv3.WithRev(max(r.resumeAt-1, 1)))
	}
	select {
	case out <- first.resp:
		r.waiting[0], r.waiting = held{}, r.waiting[1:]
		r.account(-first.size)
	case resp, open := <-r.source.responses:
		r.take(resp, open)
	case next := <-r.next:
		r.adopt(next)
	case <-r.ctx.Done():
		return false
	case <-r.closing.Done():
		return false
	}
	return true
}

func (r *relay) adopt(next source) {
	if r.source.responses == nil { // the watch has ended, and only its backlog is left
		next.cancel()
	} else {
		r.source.cancel()
		r.source = next
	}
	r.next, r.paused, r.resuming = nil, !r.resuming, false
}

func (r *relay) take(resp clientv3.WatchResponse, open bool) {
	switch {
	case !open:
		r.source.responses = nil
		return
	case resp.Err() != nil:
		r.source.responses = nil
	case r.paused || resp.Created && r.resumeAt != 0:
		return
	case len(resp.Events) > 0 && r.repeats(resp.Events[0]):
		resp.Events = slices.DeleteFunc(resp.Events, r.repeats)
		if len(resp.Events) == 0 {
			return
		}
	}
	if len(r.waiting) == 0 {
		select {
		case r.out <- resp:
			return
		default:
		}
	}
	size := sizeOf(resp)
	if len(r.waiting) > 0 && len(resp.Events) > 0 && r.overflows(size) {
		r.paused, r.resumeAt = true, resp.Events[0].Kv.GetModRevision()
		// A watch with no events keeps the stream, whose checks for a restore cover this one's pause.
		r.replaceSource(clientv3.WithRev(0), clientv3.WithFilterPut(), clientv3.WithFilterDelete())
		return
	}
	r.waiting = append(r.waiting, held{resp, size})
	r.account(size)
}

// repeats reports whether an event is from before the last pause.
func (r *relay) repeats(e *clientv3.Event) bool { return e.Kv.GetModRevision() < r.resumeAt }

func (r *relay) overflows(more int64) bool {
	size := r.size + more
	return size > maxPerWatch || size > minPerWatch && r.total.Load()+more > maxTotal
}

func (r *relay) account(size int64) {
	r.size += size
	r.total.Add(size)
}

func (r *relay) end() {
	r.source.cancel()
	r.account(-r.size)
	close(r.out)
	if r.next != nil {
		(<-r.next).cancel()
	}
}

func sizeOf(resp clientv3.WatchResponse) int64 {
	size := eventOverhead
	for _, e := range resp.Events {
		size += eventOverhead + len(e.Kv.GetKey()) + len(e.Kv.GetValue()) + len(e.PrevKv.GetKey()) + len(e.PrevKv.GetValue())
	}
	return int64(size)
}
