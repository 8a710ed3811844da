package balancer

import (
	"errors"

	grpcbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
)

// picker carries out the choice that an interceptor has made with the pool.
type picker struct{ *etcdBalancer }

func (p picker) Pick(info grpcbalancer.PickInfo) (grpcbalancer.PickResult, error) {
	d := pool.DirectionOf(info.Ctx)
	if d == nil {
		return p.pickUndirected(info)
	}
	t := transportOf(d.Conn)
	if t.balancer != p.etcdBalancer {
		d.Sent = true // it goes out, although not where it was directed
		return p.pickUndirected(info)
	}
	ready := t.ready.Load()
	open := ready != nil && ready.link == d.Link
	// With a binding's options, gRPC picks again only if no server saw the last try.
	d.Sent = open || d.Sent && !p.bound
	if !open {
		return grpcbalancer.PickResult{}, d.Conn.ClosedError()
	}
	return grpcbalancer.PickResult{SubConn: ready.subConn}, nil
}

// pickUndirected serves channels that have the balancer but no interceptors.
func (p picker) pickUndirected(info grpcbalancer.PickInfo) (grpcbalancer.PickResult, error) {
	if p.pool.AnswerFind(info.Ctx) {
		return grpcbalancer.PickResult{}, status.Error(codes.Unavailable, "outrigger: found the balancer")
	}
	need := rpc.PlanFor(info.FullMethodName, nil).Need
	if _, listed := rpc.Lookup(info.FullMethodName); !listed || need == rpc.NeedRead {
		need = rpc.NeedLocalRead // a picker does not see the request, which may need no quorum
	}
	c, err := p.pool.ChooseUntimed(need)
	if err != nil {
		// Not a status, so that gRPC lets a wait-for-ready call go on waiting.
		return grpcbalancer.PickResult{}, errors.New(status.Convert(err).Message())
	}
	if c != nil {
		if ready := transportOf(c).ready.Load(); ready != nil {
			return grpcbalancer.PickResult{SubConn: ready.subConn}, nil
		}
	}
	return grpcbalancer.PickResult{}, grpcbalancer.ErrNoSubConnAvailable
}

func transportOf(c *pool.Conn) *transport {
	t, _ := c.Transport.(*transport)
	return t
}
