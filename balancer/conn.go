package balancer

import (
	"context"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	grpcbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/connectivity"
	grpcresolver "google.golang.org/grpc/resolver"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/resolver"
)

const (
	// reconnectSpread is the window in which the clients of a lost connection dial again.
	reconnectSpread = 100 * time.Millisecond
	// Beyond fewEndpoints, each adds up to dialSpacing to the wait after a failed dial. A long
	// list of dead ones then costs about as many dials a second as a short one.
	fewEndpoints, dialSpacing = 16, 50 * time.Millisecond
	// slowDial is how long a step of a dial may take before another dial races it, where that
	// might reach another member. It is above the round trip between any two regions.
	slowDial = 600 * time.Millisecond
	// maxSpares bounds the connections that race the one in use.
	maxSpares = 3
)

// Conn is a pool's connection to one endpoint, and takes the evidence about it.
type Conn struct {
	*health.Endpoint

	// InFlight counts the unary calls that await an answer.
	InFlight atomic.Int64

	pool    *Pool
	target  resolver.Target
	name    string
	address grpcresolver.Address
	// ready is set while the connection can carry calls.
	ready atomic.Pointer[transport]

	// The rest is guarded by pool.mu.
	current *subConn
	// spares race current while that does not connect, or does not prove quorum.
	spares []*subConn
	// unresolved is set while DNS has given nothing to dial.
	unresolved bool
}

// transport is a SubConn from its handshake until its connection ends.
type transport struct {
	subConn grpcbalancer.SubConn
	link    *health.Link
	secured time.Time
}

// subConn is a SubConn over all the connections that it makes.
type subConn struct {
	grpcbalancer.SubConn
	// latest and progressed are set by the handshake, on gRPC's goroutine.
	latest     atomic.Pointer[transport]
	progressed atomic.Pointer[time.Time]

	// The rest is guarded by pool.mu.
	state connectivity.State
	// timer is for the next dial: its own, or one that races it.
	timer    *time.Timer
	endTrial context.CancelFunc
}

func (s *subConn) stopWaiting() {
	if s.timer != nil {
		s.timer.Stop()
	}
	if s.endTrial != nil {
		s.endTrial()
	}
}

// shutDown lets the calls in flight finish, and then closes the socket.
func (s *subConn) shutDown() {
	s.stopWaiting()
	s.state = connectivity.Shutdown
	s.Shutdown()
}

// Name is the endpoint as the snapshot lists it.
func (c *Conn) Name() string { return c.name }

// Link returns the traffic of the connection that calls go over now, or nil if there is none.
func (c *Conn) Link() *health.Link {
	if t := c.ready.Load(); t != nil {
		return t.link
	}
	return nil
}

func (c *Conn) dial() {
	var err error
	if c.current, err = c.newSubConn(); err != nil {
		c.Disconnected(err.Error())
	}
}

func (c *Conn) newSubConn() (s *subConn, err error) {
	s = &subConn{}
	progress := func() { s.progressed.Store(new(time.Now())) }
	secured := func(conn net.Conn) net.Conn {
		progress()
		t := &transport{subConn: s.SubConn, link: c.NewLink(), secured: time.Now()}
		s.latest.Store(t)
		return newTap(conn, t.link)
	}
	//nolint:staticcheck // only SubConns with several addresses are deprecated, and no other option reaches the handshake
	s.SubConn, err = c.pool.cc.NewSubConn([]grpcresolver.Address{c.address}, grpcbalancer.NewSubConnOptions{
		CredsBundle: newTapBundle(c.pool.opts, progress, secured),
		StateListener: func(state grpcbalancer.SubConnState) {
			if state.ConnectivityState == connectivity.TransientFailure {
				// The name may have a new address.
				c.pool.roster.discovery.Hurry()
				c.pool.cc.ResolveNow(grpcresolver.ResolveNowOptions{})
			}
			c.pool.mu.Lock()
			defer c.pool.mu.Unlock()
			if s.state != connectivity.Shutdown {
				c.stateChanged(s, state)
			}
		},
	})
	if err != nil {
		return nil, err
	}
	s.Connect()
	return s, nil
}

func (c *Conn) hangUp() {
	c.ready.Store(nil)
	c.dropSpares()
	if c.current != nil {
		c.current.shutDown()
		c.current = nil
	}
}

func (c *Conn) dropSpares() {
	for _, s := range c.spares {
		s.shutDown()
	}
	c.spares = nil
}

func (c *Conn) addSpare() {
	if len(c.spares) == maxSpares {
		c.spares[0].shutDown()
		c.spares = slices.Delete(c.spares, 0, 1)
	}
	if s, err := c.newSubConn(); err == nil {
		c.spares = append(c.spares, s)
	}
}

func (c *Conn) stateChanged(s *subConn, next grpcbalancer.SubConnState) {
	wasReady, inUse := s.state == connectivity.Ready, s == c.current
	s.state = next.ConnectivityState
	s.stopWaiting()
	switch s.state {
	case connectivity.Connecting:
		s.progressed.Store(new(time.Now()))
		c.raceIfSlow(s)
	case connectivity.Ready:
		if roundTrip := time.Since(s.latest.Load().secured); inUse || c.ready.Load() == nil {
			c.use(s, roundTrip)
		} else {
			c.try(s, roundTrip)
		}
	case connectivity.Idle:
		if inUse && wasReady {
			c.ready.Store(nil)
			c.dropSpares()
			c.Disconnected("connection closed")
		}
		c.redialSoon(s, wasReady)
	case connectivity.TransientFailure:
		if inUse {
			c.ready.Store(nil)
			c.Disconnected(dialFailure(next.ConnectionError))
		}
	case connectivity.Shutdown:
	}
}

// redialSoon follows a lost connection, or gRPC's backoff after a failed dial.
func (c *Conn) redialSoon(s *subConn, lost bool) {
	spread := time.Duration(len(*c.pool.conns.Load())-fewEndpoints) * dialSpacing
	if lost {
		spread = reconnectSpread
	}
	switch {
	case s != c.current && c.ready.Load() == nil:
		s.shutDown() // it only raced a dial, and that one is repeated
		c.spares = slices.DeleteFunc(c.spares, func(other *subConn) bool { return other == s })
	case spread > 0:
		s.timer = time.AfterFunc(rand.N(spread), s.Connect)
	default:
		s.Connect()
	}
}

// raceIfSlow dials again beside a dial that hangs, as one does that a load balancer has
// given to a frozen member.
func (c *Conn) raceIfSlow(s *subConn) {
	wait := slowDial
	if usual := c.Latency(); usual > 0 {
		wait = min(wait, slowDial/3+4*usual)
	} else if s != c.current {
		wait /= 2
	}
	s.timer = time.AfterFunc(time.Until(s.progressed.Load().Add(wait)), func() {
		c.pool.mu.Lock()
		defer c.pool.mu.Unlock()
		switch {
		case s.state != connectivity.Connecting || c.ready.Load() != nil || len(c.spares) == maxSpares:
		case time.Since(*s.progressed.Load()) < wait:
			c.raceIfSlow(s)
		case c.MayFrontOthers():
			c.addSpare()
		}
	})
}

// use sends calls over s from now on.
func (c *Conn) use(s *subConn, roundTrip time.Duration) {
	c.spares = slices.DeleteFunc(c.spares, func(other *subConn) bool { return other == s })
	c.dropSpares()
	t, old := s.latest.Load(), c.current
	c.current = s
	c.ready.Store(t)
	c.Connected(directConn(s), t.link, roundTrip)
	if old != s {
		old.shutDown()
	}
}

// try has the monitor compare a spare with the connection in use.
func (c *Conn) try(s *subConn, roundTrip time.Duration) {
	ctx, cancel := context.WithCancel(c.pool.ctx)
	s.endTrial = cancel
	c.Offer(ctx, directConn(s), s.latest.Load().link, func() {
		c.pool.mu.Lock()
		defer c.pool.mu.Unlock()
		if ctx.Err() == nil {
			cancel()
			c.use(s, roundTrip)
		}
	})
}

// dialer is a connection as its monitor sees it.
type dialer struct{ conn *Conn }

func (d dialer) do(f func()) {
	d.conn.pool.mu.Lock()
	defer d.conn.pool.mu.Unlock()
	if d.conn.current != nil {
		f()
	}
}

func (d dialer) Redial()     { d.do(func() { d.conn.hangUp(); d.conn.dial() }) }
func (d dialer) DialBeside() { d.do(d.conn.addSpare) }
func (d dialer) DropSpares() { d.do(d.conn.dropSpares) }

// directConn gives probes a way to call one SubConn. gRPC drops it at the next change of state.
func directConn(s *subConn) grpc.ClientConnInterface {
	producer, _ := s.GetOrBuildProducer(directCalls{})
	conn, _ := producer.(grpc.ClientConnInterface)
	return conn
}

type directCalls struct{}

func (directCalls) Build(conn any) (grpcbalancer.Producer, func()) { return conn, func() {} }

// dialFailure peels gRPC's wrapping off the cause.
func dialFailure(err error) string {
	text := err.Error()
	if quoted, ok := strings.CutPrefix(text, `connection error: desc = "`); ok {
		text = strings.ReplaceAll(strings.TrimSuffix(quoted, `"`), `\"`, `"`)
	}
	text = strings.TrimPrefix(text, "transport: ")
	return strings.TrimPrefix(text, "Error while dialing: ")
}
