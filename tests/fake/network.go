package fake

import (
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"
)

// Dials returns the time of each attempt to connect to the member.
func (m *Member) Dials() []time.Time {
	m.cluster.mu.Lock()
	defer m.cluster.mu.Unlock()
	return slices.Clone(m.dials)
}

// OpenConns counts the connections that clients hold to the member.
func (m *Member) OpenConns() int {
	m.cluster.mu.Lock()
	defer m.cluster.mu.Unlock()
	return len(m.conns)
}

// DropConns breaks the member's connections. Clients may dial again.
func (m *Member) DropConns() {
	m.cluster.mu.Lock()
	conns := slices.Collect(maps.Keys(m.conns))
	m.cluster.mu.Unlock()
	for _, conn := range conns {
		_ = conn.Close() // closing a pipe cannot fail
	}
}

func (m *Member) dial(ctx context.Context) (net.Conn, error) {
	m.cluster.mu.Lock()
	m.dials = append(m.dials, time.Now())
	m.cluster.mu.Unlock()
	if m.Has(Down) {
		return nil, fmt.Errorf("dial tcp %s: %w", m.Endpoint, syscall.ECONNREFUSED)
	}
	pipe, err := m.listener.DialContext(ctx)
	if err != nil {
		return nil, err
	}
	conn := &clientConn{Conn: pipe, member: m}
	m.cluster.mu.Lock()
	defer m.cluster.mu.Unlock()
	m.conns[conn] = struct{}{}
	return conn, nil
}

// clientConn is the client's end of a connection.
type clientConn struct {
	net.Conn
	member *Member
}

func (c *clientConn) RemoteAddr() net.Addr {
	return &net.UnixAddr{Net: "fake", Name: c.member.Endpoint}
}

func (c *clientConn) Close() error {
	c.member.cluster.mu.Lock()
	delete(c.member.conns, c)
	c.member.cluster.mu.Unlock()
	return c.Conn.Close()
}

// gatedListener accepts connections that stand still while the member is blackholed.
type gatedListener struct {
	net.Listener
	member *Member
}

func (l gatedListener) Accept() (net.Conn, error) {
	pipe, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	conn := &gatedConn{Conn: pipe, member: l.member, closed: make(chan struct{})}
	conn.markClosed = sync.OnceFunc(func() { close(conn.closed) })
	return conn, nil
}

type gatedConn struct {
	net.Conn
	member     *Member
	closed     chan struct{}
	markClosed func()
}

func (c *gatedConn) pass() bool {
	return c.member.cluster.await(c.closed, func() bool { return c.member.faults&Blackholed == 0 })
}

func (c *gatedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if !c.pass() {
		return 0, net.ErrClosed
	}
	return n, err
}

func (c *gatedConn) Write(p []byte) (int, error) {
	if !c.pass() {
		return 0, net.ErrClosed
	}
	return c.Conn.Write(p)
}

func (c *gatedConn) Close() error {
	c.markClosed()
	return c.Conn.Close()
}
