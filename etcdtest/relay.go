package etcdtest

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// A route says where an accepted connection leads, and through which links.
type route struct {
	target            string
	source            io.Reader // the connection, with anything the router read ahead
	requests, replies *link
}

// A relay accepts TCP connections on a fixed address and forwards them.
type relay struct {
	addr   string
	router func(net.Conn) (route, error)

	open, accepted atomic.Int64
	workers        sync.WaitGroup

	mu       sync.Mutex // guards the fields below
	listener net.Listener
	conns    *connSet
}

// A connSet is the connections accepted since the last reset.
type connSet struct {
	ctx     context.Context
	cut     context.CancelFunc
	sockets sync.WaitGroup // the callers' sockets that are still open
}

func newConnSet() *connSet {
	ctx, cut := context.WithCancel(context.Background())
	return &connSet{ctx: ctx, cut: cut}
}

func newRelay(addr string, router func(net.Conn) (route, error)) *relay {
	return &relay{addr: addr, router: router, conns: newConnSet()}
}

// listen opens the port, unless it is open.
func (r *relay) listen() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.listener != nil {
		return nil
	}
	listener, err := net.Listen("tcp4", r.addr)
	if err != nil {
		return err
	}
	r.listener = listener
	r.workers.Go(func() { r.accept(listener) })
	return nil
}

// refuse closes the port and leaves established connections alone.
func (r *relay) refuse() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.listener != nil {
		r.listener.Close()
		r.listener = nil
	}
}

// reset aborts the established connections, dropping whatever is in transit.
// It waits until they are closed, or a link healed next could let bytes through.
func (r *relay) reset() {
	r.mu.Lock()
	old := r.conns
	r.conns = newConnSet()
	r.mu.Unlock()
	old.cut()
	old.sockets.Wait()
}

func (r *relay) close() {
	r.refuse()
	r.mu.Lock()
	r.conns.cut()
	r.mu.Unlock()
	r.workers.Wait()
}

func (r *relay) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(pollInterval) // out of descriptors, most likely
			continue
		}
		r.mu.Lock()
		current := r.conns
		current.sockets.Add(1)
		r.mu.Unlock()
		r.accepted.Add(1)
		r.open.Add(1)
		r.workers.Go(func() { r.serve(current, conn.(*net.TCPConn)) })
	}
}

func (r *relay) serve(conns *connSet, caller *net.TCPConn) {
	callerGone := sync.OnceFunc(func() { r.open.Add(-1) })
	defer callerGone()

	var workers sync.WaitGroup
	defer workers.Wait()
	ctx, hangUp := context.WithCancel(conns.ctx)
	defer hangUp()
	workers.Go(func() {
		<-ctx.Done()
		if conns.ctx.Err() != nil {
			_ = caller.SetLinger(0) // close with a reset
		}
		caller.Close()
		conns.sockets.Done()
	})

	route, err := r.router(caller)
	if err != nil {
		return
	}
	target, err := new(net.Dialer).DialContext(ctx, "tcp4", route.target)
	if err != nil {
		_ = caller.SetLinger(0)
		return
	}
	defer target.Close()

	requests := newPipe(route.source, target, route.requests)
	replies := newPipe(target, caller, route.replies)
	workers.Go(func() { requests.deliver(ctx); hangUp() })
	workers.Go(func() { replies.deliver(ctx); hangUp() })
	targetGone := make(chan struct{})
	workers.Go(func() { replies.receive(ctx); close(targetGone) })
	workers.Go(func() {
		requests.receive(ctx)
		callerGone()
		<-targetGone
		hangUp() // both ends have left, so there is no need to wait for a heal
	})
	<-ctx.Done()
}
