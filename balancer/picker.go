package balancer

import (
	"context"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	grpcbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/base"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/health"
)

// Directed is a context that sends one gRPC call over one connection.
type Directed struct {
	context.Context
	Conn *Conn
	// Link is the connection of Conn that the call is for. Once that is replaced, the call fails unsent.
	Link *health.Link

	sent bool
}

type directedKey struct{}

// Value implements [context.Context].
func (d *Directed) Value(key any) any {
	if key == (directedKey{}) {
		return d
	}
	return d.Context.Value(key)
}

// Sent reports, once the call has returned, whether it may have left the client.
// False is proof that it did not.
func (d *Directed) Sent() bool { return d.sent }

// RequiresLeader reports whether ctx came from clientv3.WithRequireLeader.
func RequiresLeader(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	return slices.Contains(md[rpctypes.MetadataRequireLeaderKey], rpctypes.MetadataHasLeader)
}

// picker carries out the choice that an interceptor has made with [Pool.Choose].
type picker struct{ pool *Pool }

func (p picker) Pick(info grpcbalancer.PickInfo) (grpcbalancer.PickResult, error) {
	d, ok := info.Ctx.Value(directedKey{}).(*Directed)
	if !ok {
		return p.pickUndirected(info)
	}
	if d.Conn.pool != p.pool {
		d.sent = true // it goes out, although not where it was directed
		return p.pickUndirected(info)
	}
	t := d.Conn.ready.Load()
	open := t != nil && t.link == d.Link
	// With a binding's options, gRPC picks again only if no server saw the last try.
	d.sent = open || d.sent && p.pool.binding == nil
	if !open {
		return grpcbalancer.PickResult{}, d.Conn.ClosedError()
	}
	return grpcbalancer.PickResult{SubConn: t.subConn}, nil
}

// ClosedError is the error of a call that was not sent, since the connection chosen for it has closed.
func (c *Conn) ClosedError() error {
	return status.Errorf(codes.Unavailable, "outrigger: the connection to %s closed", c.name)
}

// undirectedProof is how old a member's proof may get under calls that nobody times.
const undirectedProof = 500 * time.Millisecond

// pickUndirected serves connections that have the balancer but no interceptors.
func (p picker) pickUndirected(info grpcbalancer.PickInfo) (grpcbalancer.PickResult, error) {
	if answer, ok := info.Ctx.Value(findKey{}).(**Pool); ok {
		*answer = p.pool
		return grpcbalancer.PickResult{}, status.Error(codes.Unavailable, "outrigger: found the balancer")
	}
	v := p.pool.View()
	route := Route{Need: needOf(info.FullMethodName), FailFast: true}
	if c := p.pool.choose(v, route); c != nil {
		c.Verify(time.Now().Add(-undirectedProof))
		if t := c.ready.Load(); t != nil {
			return grpcbalancer.PickResult{SubConn: t.subConn}, nil
		}
	} else if err := p.pool.hopeless(v, route); err != nil {
		return grpcbalancer.PickResult{}, waitable(status.Convert(err).Message())
	}
	return grpcbalancer.PickResult{}, grpcbalancer.ErrNoSubConnAvailable
}

// waitable is not a status, so gRPC lets a wait-for-ready call go on waiting.
type waitable string

func (w waitable) Error() string { return string(w) }

// needOf judges by the method alone, since a picker does not see the request.
func needOf(method string) Need {
	switch method[strings.LastIndexByte(method, '/')+1:] {
	case "Put", "DeleteRange", "Txn", "Compact", "LeaseGrant", "LeaseRevoke":
		return Write
	case "Status", "Defragment", "Hash", "HashKV":
		return Named
	}
	return LocalRead
}

func failingState(err error) grpcbalancer.State {
	return grpcbalancer.State{ConnectivityState: connectivity.TransientFailure, Picker: base.NewErrPicker(err)}
}
