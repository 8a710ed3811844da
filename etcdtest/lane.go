package etcdtest

import (
	"bytes"
	"context"
	"io"
	"slices"
	"sync"
	"time"
)

// maxQueued is where a lane starts to push back on its sender. It allows
// 128 MB/s through a delay of 500 ms.
const maxQueued = 64 << 20

// A lane carries one direction of one connection through a valve. With the
// valve open it is a plain copy loop; otherwise bytes wait in a queue.
type lane struct {
	src   io.Reader
	dst   io.Writer
	valve *valve

	filled, drained chan struct{} // wake deliver and receive

	mu     sync.Mutex // guards the fields below; never held during I/O
	queue  []chunk    // a chunk stays here until it is written, which keeps the order
	queued int        // bytes
}

// A chunk is data in transit. Nil data is the end of the stream.
type chunk struct {
	data []byte
	left time.Time
}

func newLane(src io.Reader, dst io.Writer, v *valve) *lane {
	return &lane{src: src, dst: dst, valve: v, filled: make(chan struct{}, 1), drained: make(chan struct{}, 1)}
}

// receive reads the source until either end fails.
func (l *lane) receive(ctx context.Context) {
	defer l.end()
	buf := make([]byte, 32<<10)
	for {
		n, err := l.src.Read(buf)
		if n > 0 && !l.forward(ctx, buf[:n]) || err != nil {
			return
		}
	}
}

func (l *lane) forward(ctx context.Context, data []byte) (ok bool) {
	l.valve.taken.Add(int64(len(data)))
	f := l.valve.current.Load()
	if f.open() && l.backlog() == 0 {
		_, err := l.dst.Write(data)
		return err == nil
	}
	for part := range slices.Chunk(bytes.Clone(data), f.chunkSize()) {
		l.push(chunk{part, l.valve.departure(f, len(part))})
	}
	for l.backlog() > f.backlogLimit() {
		select {
		case <-l.drained:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// end queues the end of the stream, which is held and delayed like data. A
// sender that gives up on a silent link takes its unsent bytes with it.
func (l *lane) end() {
	if l.valve.current.Load().held {
		l.mu.Lock()
		for i := range l.queue {
			l.queue[i].data = nil
		}
		l.mu.Unlock()
	}
	l.push(chunk{left: time.Now()})
}

// deliver writes queued chunks as they fall due, until the stream ends.
func (l *lane) deliver(ctx context.Context) {
	for ctx.Err() == nil {
		f := l.valve.current.Load()
		next, waiting := l.peek()
		var filled <-chan struct{}
		var due <-chan time.Time
		switch left := f.delay - time.Since(next.left); {
		case f.held:
		case !waiting:
			filled = l.filled
		case left > 0:
			due = time.After(left)
		case next.data == nil:
			return
		default:
			if _, err := l.dst.Write(next.data); err != nil {
				return
			}
			l.pop(len(next.data))
			continue
		}
		select {
		case <-filled:
		case <-due:
		case <-f.replaced:
		case <-ctx.Done():
		}
	}
}

func (l *lane) backlog() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.queued
}

func (l *lane) push(c chunk) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.queue = append(l.queue, c)
	l.queued += len(c.data)
	wake(l.filled)
}

func (l *lane) peek() (chunk, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.queue) == 0 {
		return chunk{}, false
	}
	return l.queue[0], true
}

func (l *lane) pop(size int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.queue[0] = chunk{}
	l.queue = l.queue[1:]
	l.queued -= size
	wake(l.drained)
}

func wake(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
