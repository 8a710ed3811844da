package balancer

import (
	"context"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	grpcbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/connectivity"
	grpcresolver "google.golang.org/grpc/resolver"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/timing"
)

const (
	// fewEndpoints is the number beyond which failed dials are spaced out.
	fewEndpoints = 16
	// maxSpares bounds the connections that race the one in use.
	maxSpares = 3
)

// transport is the [pool.Transport]: one SubConn for an endpoint, and at times spares that race it.
type transport struct {
	conn     *pool.Conn
	balancer *etcdBalancer
	address  grpcresolver.Address
	// ready is set while the endpoint can take calls.
	ready atomic.Pointer[connection]

	// mu guards the fields below, and those of each subConn that say so.
	mu      sync.Mutex
	current *subConn
	// spares race current while that does not connect, or does not prove quorum.
	spares []*subConn
}

// connection is a SubConn from its handshake until its connection ends.
type connection struct {
	subConn grpcbalancer.SubConn
	link    *evidence.Link
	secured time.Time
}

// subConn is a SubConn over all the connections that it makes.
type subConn struct {
	grpcbalancer.SubConn
	// latest and progressed are set by the handshake, on gRPC's goroutine.
	latest     atomic.Pointer[connection]
	progressed atomic.Pointer[time.Time]

	// The rest is guarded by transport.mu.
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

func (t *transport) Link() *evidence.Link {
	if ready := t.ready.Load(); ready != nil {
		return ready.link
	}
	return nil
}

func (t *transport) dial() {
	var err error
	if t.current, err = t.newSubConn(); err != nil {
		t.conn.Disconnected(err.Error())
	}
}

func (t *transport) newSubConn() (s *subConn, err error) {
	s = &subConn{}
	progress := func() { s.progressed.Store(new(time.Now())) }
	secured := func(conn net.Conn) net.Conn {
		progress()
		ready := &connection{subConn: s.SubConn, link: t.conn.NewLink(), secured: time.Now()}
		s.latest.Store(ready)
		return newTap(conn, ready.link)
	}
	//nolint:staticcheck // only SubConns with several addresses are deprecated, and no other option reaches the handshake
	s.SubConn, err = t.balancer.cc.NewSubConn([]grpcresolver.Address{t.address}, grpcbalancer.NewSubConnOptions{
		CredsBundle: newTapBundle(t.balancer.opts, progress, secured),
		StateListener: func(state grpcbalancer.SubConnState) {
			if state.ConnectivityState == connectivity.TransientFailure {
				// The name may have a new address.
				t.balancer.pool.ResolveNow()
				t.balancer.cc.ResolveNow(grpcresolver.ResolveNowOptions{})
			}
			t.mu.Lock()
			defer t.mu.Unlock()
			if s.state != connectivity.Shutdown {
				t.stateChanged(s, state)
			}
		},
	})
	if err != nil {
		return nil, err
	}
	s.Connect()
	return s, nil
}

func (t *transport) disconnect() {
	t.ready.Store(nil)
	t.dropSpares()
	if t.current != nil {
		t.current.shutDown()
		t.current = nil
	}
}

func (t *transport) dropSpares() {
	for _, s := range t.spares {
		s.shutDown()
	}
	t.spares = nil
}

func (t *transport) addSpare() {
	if len(t.spares) == maxSpares {
		t.spares[0].shutDown()
		t.spares = slices.Delete(t.spares, 0, 1)
	}
	if s, err := t.newSubConn(); err == nil {
		t.spares = append(t.spares, s)
	}
}

func (t *transport) stateChanged(s *subConn, next grpcbalancer.SubConnState) {
	wasReady, inUse := s.state == connectivity.Ready, s == t.current
	s.state = next.ConnectivityState
	s.stopWaiting()
	switch s.state {
	case connectivity.Connecting:
		s.progressed.Store(new(time.Now()))
		t.raceIfSlow(s)
	case connectivity.Ready:
		if roundTrip := time.Since(s.latest.Load().secured); inUse || t.ready.Load() == nil {
			t.use(s, roundTrip)
		} else {
			t.try(s, roundTrip)
		}
	case connectivity.Idle:
		if inUse && wasReady {
			t.ready.Store(nil)
			t.dropSpares()
			t.conn.Disconnected("connection closed")
		}
		t.redialSoon(s, wasReady)
	case connectivity.TransientFailure:
		if inUse {
			t.ready.Store(nil)
			t.conn.Disconnected(dialFailure(next.ConnectionError))
		}
	case connectivity.Shutdown:
	}
}

// redialSoon follows a lost connection, or gRPC's backoff after a failed dial.
func (t *transport) redialSoon(s *subConn, lost bool) {
	spread := time.Duration(t.balancer.pool.Len()-fewEndpoints) * timing.DialSpacing
	if lost {
		spread = timing.ReconnectSpread
	}
	switch {
	case s != t.current && t.ready.Load() == nil:
		s.shutDown() // it only raced a dial, and that one is repeated
		t.spares = slices.DeleteFunc(t.spares, func(other *subConn) bool { return other == s })
	case spread > 0:
		s.timer = time.AfterFunc(backoff.Within(spread), s.Connect)
	default:
		s.Connect()
	}
}

// raceIfSlow dials again beside a dial that hangs, as one does that a load balancer has
// given to a frozen member.
func (t *transport) raceIfSlow(s *subConn) {
	wait := timing.SlowDial
	if usual := t.conn.Latency(); usual > 0 {
		wait = min(wait, timing.SlowDial/3+4*usual)
	} else if s != t.current {
		wait /= 2
	}
	s.timer = time.AfterFunc(time.Until(s.progressed.Load().Add(wait)), func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		switch {
		case s.state != connectivity.Connecting || t.ready.Load() != nil || len(t.spares) == maxSpares:
		case time.Since(*s.progressed.Load()) < wait:
			t.raceIfSlow(s)
		case t.conn.MayBeLoadBalancer():
			t.addSpare()
		}
	})
}

// use sends calls over s from now on.
func (t *transport) use(s *subConn, roundTrip time.Duration) {
	t.spares = slices.DeleteFunc(t.spares, func(other *subConn) bool { return other == s })
	t.dropSpares()
	ready, old := s.latest.Load(), t.current
	t.current = s
	t.ready.Store(ready)
	t.conn.Connected(directConn(s), ready.link, roundTrip)
	if old != s {
		old.shutDown()
	}
}

// try has the monitor compare a spare with the connection in use.
func (t *transport) try(s *subConn, roundTrip time.Duration) {
	ctx, cancel := context.WithCancel(t.balancer.pool.Context())
	s.endTrial = cancel
	t.conn.Offer(ctx, directConn(s), s.latest.Load().link, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if ctx.Err() == nil {
			cancel()
			t.use(s, roundTrip)
		}
	})
}

func (t *transport) Dial()       { t.locked(t.dial) }
func (t *transport) Disconnect() { t.locked(t.disconnect) }
func (t *transport) Redial()     { t.ifDialed(func() { t.disconnect(); t.dial() }) }
func (t *transport) DialBeside() { t.ifDialed(t.addSpare) }
func (t *transport) DropSpares() { t.ifDialed(t.dropSpares) }

func (t *transport) Dialed() (dialed bool) {
	t.ifDialed(func() { dialed = true })
	return dialed
}

func (t *transport) ifDialed(f func()) {
	t.locked(func() {
		if t.current != nil {
			f()
		}
	})
}

func (t *transport) locked(f func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f()
}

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
