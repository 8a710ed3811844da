package pool

import (
	"context"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/internal/endpoint"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/rpc"
)

// Conn is a pool's connection to one endpoint, and takes the evidence about it.
type Conn struct {
	*evidence.Endpoint
	Transport Transport
	// InFlight counts the unary calls that await an answer.
	InFlight atomic.Int64

	pool   *Pool
	name   string
	target endpoint.Target
	// unresolved is set while DNS has given nothing to dial. It is guarded by pool.mu.
	unresolved bool
}

// Transport keeps one endpoint connected, from Dial until Disconnect.
type Transport interface {
	evidence.Dialer
	Dial()
	// Disconnect lets the calls in flight finish.
	Disconnect()
	Dialed() bool
	// Link returns the traffic of the connection that calls go over now, or nil if there is none.
	Link() *evidence.Link
}

// Name is the endpoint as the snapshot lists it.
func (c *Conn) Name() string { return c.name }

// Link is that of the transport.
func (c *Conn) Link() *evidence.Link { return c.Transport.Link() }

// ClosedError is the error of a call that was not sent, since the connection chosen for it has closed.
func (c *Conn) ClosedError() error {
	return status.Errorf(codes.Unavailable, "outrigger: the connection to %s closed", c.name)
}

// RejectForeign wipes a reply from another cluster, and returns the error to give in its place.
func (c *Conn) RejectForeign(reply any) error {
	id := rpc.HeaderOf(reply).GetClusterId()
	if message, ok := reply.(proto.Message); ok {
		proto.Reset(message)
	}
	return status.Errorf(codes.Unavailable, "outrigger: %s answered for another cluster, %x", c.name, id)
}

// Directed is a context that sends one gRPC call over one connection.
type Directed struct {
	context.Context
	Conn *Conn
	// Link is the connection of Conn that the call is for. Once that is replaced, the call fails unsent.
	Link *evidence.Link
	// Sent, which the picker sets, is whether the call may have left the client. False is proof that it did not.
	Sent bool
}

type directedKey struct{}

// Value implements [context.Context].
func (d *Directed) Value(key any) any {
	if key == (directedKey{}) {
		return d
	}
	return d.Context.Value(key)
}

// DirectionOf returns where a call is to go, or nil.
func DirectionOf(ctx context.Context) *Directed {
	d, _ := ctx.Value(directedKey{}).(*Directed)
	return d
}

// FailedWith reports an error that may be the member's fault.
func (c *Conn) FailedWith(err error) {
	c.Failed("a call failed: "+status.Convert(err).Message(), rpc.Is(err, rpctypes.ErrGRPCNoLeader))
}
