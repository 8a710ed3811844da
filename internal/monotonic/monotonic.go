// Package monotonic keeps serializable reads from going back behind a revision that the client has seen.
package monotonic

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/unary"
)

type layer struct {
	next unary.Sender
	pool *pool.Pool
}

// Over returns the layer.
func Over(next unary.Sender, p *pool.Pool) unary.Sender { return &layer{next, p} }

func (l *layer) Send(r *unary.Request) unary.Result {
	if r.Plan.Kind != rpc.Read || r.Plan.Need != rpc.NeedLocalRead {
		return l.next.Send(r)
	}
	return l.read(r)
}

// read follows a stale reply by a linearizable read or, without a quorum, by a try of each other member first.
func (l *layer) read(r *unary.Request) unary.Result {
	ranges := rpc.TopLevelReads(r.Message)
	if txn, _ := r.Message.(*pb.TxnRequest); len(ranges)+len(txn.GetCompare()) == 0 {
		return l.next.Send(r) // it reads no key
	}
	floor := l.pool.Cluster.Revision()
	asksAhead := slices.ContainsFunc(ranges, func(r *pb.RangeRequest) bool { return r.GetRevision() > floor })
	stale := func(err error) bool {
		if err == nil {
			return rpc.HeaderOf(r.Reply).GetRevision() < floor
		}
		return !asksAhead && rpc.Is(err, rpctypes.ErrGRPCFutureRev) // it takes a revision already seen for a future one
	}
	local := *r
	for range max(len(l.pool.View().Members), 1) {
		result := l.next.Send(&local)
		if !stale(result.Err) {
			return result
		}
		local.Avoid = append(local.Avoid, result.Conn)
		if l.pool.View().Quorum == health.Proven {
			break
		}
	}
	linearizable := r.As(r.Plan.Method.Name, asLinearizable(r.Message), r.Reply)
	linearizable.Avoid = local.Avoid
	result := l.next.Send(linearizable)
	if revision := rpc.HeaderOf(r.Reply).GetRevision(); result.Err == nil && revision < floor {
		l.pool.Cluster.Rewind(floor, revision) // the history went back, and no member will reach the floor soon
	}
	if resp, ok := r.Reply.(*pb.TxnResponse); ok && len(ranges) == 0 {
		resp.Responses = nil // the answer to the read that asLinearizable added
	}
	return result
}

// asLinearizable returns a linearizable copy of a request that reads keys.
func asLinearizable(req any) any {
	message, _ := req.(proto.Message)
	message = proto.Clone(message)
	ranges := rpc.TopLevelReads(message)
	for _, r := range ranges {
		r.Serializable = false
	}
	if txn, ok := message.(*pb.TxnRequest); ok && len(ranges) == 0 {
		// etcd serves bare comparisons locally. A compared key is one that the user may read.
		read := &pb.RangeRequest{Key: txn.GetCompare()[0].GetKey(), CountOnly: true}
		txn.Success = []*pb.RequestOp{rpc.RangeOp(read)}
	}
	return message
}
