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
)

// Directed is a context that sends one gRPC call over one connection.
type Directed struct {
	context.Context
	Conn *Conn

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
	subConn := d.Conn.ready.Load()
	// With a binding's options, gRPC picks again only if no server saw the last try.
	d.sent = subConn != nil || d.sent && p.pool.binding == nil
	if subConn == nil {
		return grpcbalancer.PickResult{}, status.Errorf(codes.Unavailable, "outrigger: the connection to %s closed", d.Conn.name)
	}
	return grpcbalancer.PickResult{SubConn: *subConn}, nil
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
		if since := time.Now().Add(-undirectedProof); !c.ProvenSince(since) {
			c.Verify(since)
		}
		if subConn := c.ready.Load(); subConn != nil {
			return grpcbalancer.PickResult{SubConn: *subConn}, nil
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
