package balancer

import (
	"math/rand/v2"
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

// reconnectSpread is the window in which the clients of a lost connection dial again.
const reconnectSpread = 100 * time.Millisecond

// Conn is a pool's connection to one endpoint, and takes the evidence about it.
type Conn struct {
	*health.Endpoint

	// InFlight counts the unary calls that await an answer.
	InFlight atomic.Int64

	pool    *Pool
	target  resolver.Target
	name    string
	address grpcresolver.Address
	// ready holds the SubConn while it can carry calls.
	ready atomic.Pointer[grpcbalancer.SubConn]

	// The rest is guarded by pool.mu.
	subConn   grpcbalancer.SubConn
	reconnect *time.Timer
	// unresolved is set while DNS has given nothing to dial.
	unresolved bool
}

// Name is the endpoint as the snapshot lists it.
func (c *Conn) Name() string { return c.name }

func (c *Conn) dial() {
	var subConn grpcbalancer.SubConn
	//nolint:staticcheck // only SubConns with several addresses are deprecated
	subConn, err := c.pool.cc.NewSubConn([]grpcresolver.Address{c.address}, grpcbalancer.NewSubConnOptions{
		StateListener: func(s grpcbalancer.SubConnState) {
			if s.ConnectivityState == connectivity.TransientFailure {
				// The name may have a new address.
				c.pool.roster.discovery.Hurry()
				c.pool.cc.ResolveNow(grpcresolver.ResolveNowOptions{})
			}
			c.pool.mu.Lock()
			defer c.pool.mu.Unlock()
			if c.subConn == subConn {
				c.stateChanged(s)
			}
		},
	})
	if err != nil {
		c.Disconnected(err.Error())
		return
	}
	c.subConn = subConn
	subConn.Connect()
}

// hangUp lets the calls in flight finish, and then closes the socket.
func (c *Conn) hangUp() {
	c.ready.Store(nil)
	if c.reconnect != nil {
		c.reconnect.Stop()
	}
	if c.subConn != nil {
		c.subConn.Shutdown()
		c.subConn = nil
	}
}

func (c *Conn) redial() {
	c.pool.mu.Lock()
	defer c.pool.mu.Unlock()
	if c.subConn != nil {
		c.hangUp()
		c.dial()
	}
}

func (c *Conn) stateChanged(s grpcbalancer.SubConnState) {
	subConn := c.subConn
	switch s.ConnectivityState {
	case connectivity.Ready:
		c.ready.Store(&subConn)
		// gRPC drops the producer at the next change of state.
		producer, _ := subConn.GetOrBuildProducer(directCalls{})
		conn, _ := producer.(grpc.ClientConnInterface)
		c.Connected(conn)
	case connectivity.Idle:
		if c.ready.Swap(nil) == nil {
			subConn.Connect() // gRPC's backoff has passed
			return
		}
		c.Disconnected("connection closed")
		c.reconnect = time.AfterFunc(rand.N(reconnectSpread), subConn.Connect)
	case connectivity.TransientFailure:
		c.ready.Store(nil)
		c.Disconnected(dialFailure(s.ConnectionError))
	case connectivity.Connecting, connectivity.Shutdown:
	}
}

// directCalls is the producer that gives probes a way to call one SubConn.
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
