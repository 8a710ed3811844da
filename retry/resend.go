package retry

import (
	"math"
	"math/rand/v2"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/unary"
)

// runResendable runs a write that the table lets be repeated, and reads the repeat's answer
// in the light of the attempt that may have preceded it.
func (c *caller) runResendable(r *unary.Request) unary.Result {
	switch r.Message.(type) {
	case *pb.TxnRequest:
		if resp, ok := r.Reply.(*pb.TxnResponse); ok {
			return c.runGuarded(r, resp)
		}
	case *pb.LeaseGrantRequest:
		if resp, ok := r.Reply.(*pb.LeaseGrantResponse); ok {
			return c.runGrant(r, resp)
		}
	case *pb.LeaseRevokeRequest:
		if resp, ok := r.Reply.(*pb.LeaseRevokeResponse); ok {
			return c.runIdempotent(r, &resp.Header, rpctypes.ErrGRPCLeaseNotFound)
		}
	case *pb.CompactionRequest:
		if resp, ok := r.Reply.(*pb.CompactionResponse); ok {
			return c.runIdempotent(r, &resp.Header, rpctypes.ErrGRPCCompacted)
		}
	}
	return c.run(r, rpc.Never)
}

func (c *caller) runGuarded(r *unary.Request, resp *pb.TxnResponse) unary.Result {
	result := c.run(r, r.Plan.Resend)
	if result.Err == nil && result.Doubtful && !resp.GetSucceeded() {
		proto.Reset(resp)
		result.Err = rpctypes.ErrGRPCTimeoutDueToConnectionLost // the first attempt may be why the comparison failed
	}
	return result
}

// runGrant chooses the lease's ID, so that a repeat cannot make a second one.
func (c *caller) runGrant(r *unary.Request, resp *pb.LeaseGrantResponse) unary.Result {
	req, _ := r.Message.(*pb.LeaseGrantRequest)
	req = proto.CloneOf(req)
	req.ID = 1 + rand.Int64N(math.MaxInt64)
	grant := r.As(pb.Lease_LeaseGrant_FullMethodName, req, resp)
	for granted := false; ; granted = true {
		result := c.run(grant, r.Plan.Resend)
		// Nobody else has the ID, so this follows an attempt of ours or a proxy's repeat of it.
		if !rpc.Is(result.Err, rpctypes.ErrGRPCLeaseExist) {
			result.Doubtful = result.Doubtful || granted
			return result
		}
		lease := &pb.LeaseTimeToLiveResponse{}
		if err := c.Send(r.Aside(pb.Lease_LeaseTimeToLive_FullMethodName, &pb.LeaseTimeToLiveRequest{ID: req.GetID()}, lease)).Err; err != nil {
			return unary.Result{Err: err, Doubtful: true}
		}
		if lease.GetGrantedTTL() > 0 { // otherwise it has expired meanwhile
			resp.Header, resp.ID, resp.TTL = lease.GetHeader(), req.GetID(), lease.GetGrantedTTL()
			return unary.Result{}
		}
	}
}

// runIdempotent runs a write whose repeat fails with done if its work is done already.
func (c *caller) runIdempotent(r *unary.Request, header **pb.ResponseHeader, done error) unary.Result {
	result := c.run(r, r.Plan.Resend)
	if !result.Doubtful || !rpc.Is(result.Err, done) {
		return result
	}
	// The reply is a header alone, whose revision must not precede the write. An empty
	// nested Txn goes through Raft, and needs no permission.
	now, barrier := &pb.TxnResponse{}, &pb.TxnRequest{Success: []*pb.RequestOp{rpc.AsOp(&pb.TxnRequest{})}}
	if err := c.Send(r.Aside(pb.KV_Txn_FullMethodName, barrier, now)).Err; err != nil {
		return unary.ReplyUnavailable(err)
	}
	*header = now.GetHeader()
	return unary.Result{}
}
