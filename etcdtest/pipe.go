package etcdtest

import (
	"bytes"
	"context"
	"io"
	"slices"
	"sync"
	"time"
)

// maxQueued is where a pipe starts to push back on its sender. It allows
// 128 MB/s through a delay of 500 ms.
const maxQueued = 64 << 20

// A pipe carries one direction of one connection over a link. While the
// link has no fault it is a plain copy loop; otherwise bytes wait in a queue.
type pipe struct {
	src  io.Reader
	dst  io.Writer
	link *link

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

func newPipe(src io.Reader, dst io.Writer, l *link) *pipe {
	return &pipe{src: src, dst: dst, link: l, filled: make(chan struct{}, 1), drained: make(chan struct{}, 1)}
}

// receive reads the source until either end fails.
func (p *pipe) receive(ctx context.Context) {
	defer p.end()
	buf := make([]byte, 32<<10)
	for {
		n, err := p.src.Read(buf)
		if n > 0 && !p.forward(ctx, buf[:n]) || err != nil {
			return
		}
	}
}

func (p *pipe) forward(ctx context.Context, data []byte) (ok bool) {
	p.link.taken.Add(int64(len(data)))
	s := p.link.current.Load()
	if s.open() && p.backlog() == 0 {
		_, err := p.dst.Write(data)
		return err == nil
	}
	for part := range slices.Chunk(bytes.Clone(data), s.chunkSize()) {
		p.push(chunk{part, p.link.departure(s, len(part))})
	}
	for p.backlog() > s.backlogLimit() {
		select {
		case <-p.drained:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// end queues the end of the stream, which is held and delayed like data. A
// sender that gives up on a silent link takes its unsent bytes with it.
func (p *pipe) end() {
	if p.link.current.Load().held {
		p.mu.Lock()
		for i := range p.queue {
			p.queue[i].data = nil
		}
		p.mu.Unlock()
	}
	p.push(chunk{left: time.Now()})
}

// deliver writes queued chunks as they fall due, until the stream ends.
func (p *pipe) deliver(ctx context.Context) {
	for ctx.Err() == nil {
		s := p.link.current.Load()
		next, waiting := p.peek()
		var filled <-chan struct{}
		var due <-chan time.Time
		switch left := s.delay - time.Since(next.left); {
		case s.held:
		case !waiting:
			filled = p.filled
		case left > 0:
			due = time.After(left)
		case next.data == nil:
			return
		default:
			if _, err := p.dst.Write(next.data); err != nil {
				return
			}
			p.pop(len(next.data))
			continue
		}
		select {
		case <-filled:
		case <-due:
		case <-s.replaced:
		case <-ctx.Done():
		}
	}
}

func (p *pipe) backlog() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.queued
}

func (p *pipe) push(c chunk) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.queue = append(p.queue, c)
	p.queued += len(c.data)
	wake(p.filled)
}

func (p *pipe) peek() (chunk, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.queue) == 0 {
		return chunk{}, false
	}
	return p.queue[0], true
}

func (p *pipe) pop(size int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.queue[0] = chunk{}
	p.queue = p.queue[1:]
	p.queued -= size
	wake(p.drained)
}

func wake(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
