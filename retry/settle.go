package retry

import (
	"math"
	"math/rand/v2"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// resend says whether a write may be sent again although an attempt's outcome is unknown.
type resend uint8

const (
	never resend = iota
	// afterLoss writes cannot apply twice, but a repeat may leave the outcome unknown.
	// The first attempt is therefore waited for as long as a plain write.
	afterLoss
	// freely is for writes whose repeat always tells the outcome.
	freely
)

// runSettled runs a call. Where a write can be repeated, it does so, and reads the
// repeat's answer in the light of the attempt that may have preceded it.
func (c *call) runSettled(reply any) error {
	if c.plan.kind != Write || typed(c.method, c.req) == nil {
		return c.run(reply)
	}
	if op := asOp(c.req); op != nil && c.receipts != nil {
		return c.receipts.run(c, op, reply)
	}
	return c.runWithoutReceipt(reply)
}

func (c *call) runWithoutReceipt(reply any) error {
	switch req := c.req.(type) {
	case *pb.TxnRequest:
		if resp, ok := reply.(*pb.TxnResponse); ok && guarded(req) {
			return c.runGuarded(resp)
		}
	case *pb.LeaseGrantRequest:
		if resp, ok := reply.(*pb.LeaseGrantResponse); ok {
			return c.runGrant(req, resp)
		}
	case *pb.LeaseRevokeRequest:
		if resp, ok := reply.(*pb.LeaseRevokeResponse); ok {
			return c.runIdempotent(reply, &resp.Header, rpctypes.ErrGRPCLeaseNotFound)
		}
	case *pb.CompactionRequest:
		// The repeat of a physical compaction would not wait for the first to finish.
		if resp, ok := reply.(*pb.CompactionResponse); ok && !req.GetPhysical() {
			return c.runIdempotent(reply, &resp.Header, rpctypes.ErrGRPCCompacted)
		}
	}
	return c.run(reply)
}

func (c *call) runGuarded(resp *pb.TxnResponse) error {
	c.plan.resend = afterLoss
	err := c.run(resp)
	if err == nil && c.doubtful && !resp.GetSucceeded() {
		proto.Reset(resp)
		return status.Error(codes.Unavailable, "a reply was lost, and the comparison of the repeat failed, perhaps because of the first attempt")
	}
	return err
}

// runGrant chooses the lease's ID, so that a repeat cannot make a second one.
func (c *call) runGrant(req *pb.LeaseGrantRequest, resp *pb.LeaseGrantResponse) error {
	if req.GetID() != 0 {
		return c.run(resp) // others may know this ID: a repeat could revive a lease that they revoked
	}
	req = proto.CloneOf(req)
	req.ID = 1 + rand.Int64N(math.MaxInt64)
	c.req, c.plan.resend = req, freely
	for {
		err := c.run(resp)
		// Nobody else has the ID, so this follows an attempt of ours or a proxy's repeat of it.
		if !is(err, rpctypes.ErrGRPCLeaseExist) {
			return err
		}
		c.doubtful = true
		lease, err := c.timeToLive(req.GetID())
		if err != nil {
			return err
		}
		if lease.GetGrantedTTL() > 0 { // otherwise it has expired meanwhile
			resp.Header, resp.ID, resp.TTL = lease.GetHeader(), req.GetID(), lease.GetGrantedTTL()
			return nil
		}
	}
}

// runIdempotent runs a write whose repeat fails with done if its work is done already.
func (c *call) runIdempotent(reply any, header **pb.ResponseHeader, done error) error {
	c.plan.resend = freely
	err := c.run(reply)
	if !c.doubtful || !is(err, done) {
		return err
	}
	// The reply is a header alone, whose revision must not precede the write. An empty
	// nested Txn goes through Raft, and needs no permission.
	now, barrier := &pb.TxnResponse{}, &pb.TxnRequest{Success: []*pb.RequestOp{asOp(&pb.TxnRequest{})}}
	if err := c.aside(pb.KV_Txn_FullMethodName, barrier).run(now); err != nil {
		return c.replyUnavailable(err)
	}
	*header = now.GetHeader()
	return nil
}

func (c *call) timeToLive(id int64) (*pb.LeaseTimeToLiveResponse, error) {
	resp := &pb.LeaseTimeToLiveResponse{}
	return resp, c.aside(pb.Lease_LeaseTimeToLive_FullMethodName, &pb.LeaseTimeToLiveRequest{ID: id}).run(resp)
}

// aside returns a call made on behalf of this one, whose outcome is its own.
func (c *call) aside(method string, req any) *call {
	return &call{Caller: c.Caller, ctx: c.ctx, method: method, req: req, invoker: c.invoker, opts: c.opts, plan: planFor(method, req)}
}

// replyUnavailable is the error of a write that is known to have been applied.
func (c *call) replyUnavailable(cause error) error {
	c.applied = true
	return status.Errorf(codes.Unknown, "%s, reply unavailable: %s", Applied.prefix(), status.Convert(cause).Message())
}
