package health

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/wait"
)

func probeHeaders() metadata.MD {
	return metadata.Pairs(rpctypes.MetadataClientAPIVersionKey, version.APIVersion)
}

// send sends a probe and reads its answer. It calls left once the probe has a stream.
func (e *endpoint) send(conn *connection, o order, left func(evidence.Mark)) report {
	ctx, cancel := context.WithCancel(conn.ctx)
	defer cancel()
	md, token := probeHeaders(), e.monitor.token.Load()
	if token.authorize(md, conn) {
		defer context.AfterFunc(token.ctx, cancel)()
		if _, simple := rpc.CutSimpleToken(token.Value); simple && o.action == probeRead {
			defer e.monitor.watchToken(ctx, conn, token).Stop()
		}
	}
	timed := &probeConn{connection: conn, left: left, timeOut: cancel, sent: evidence.Mark{At: time.Now()}}
	r, err := e.ask(metadata.NewOutgoingContext(ctx, md), timed, o)
	r.sent = timed.sent.At
	if token != nil && rpc.RefusesToken(err) {
		conn.refused.Store(token)
		token.Refused(e.evidence.Streams() > 0)
	}
	if ctx.Err() != nil && r.answer != success {
		r.answer = noAnswer
	}
	if r.answer != noAnswer {
		conn.link.Answered(timed.sent, 0)
	}
	return r
}

func (e *endpoint) ask(ctx context.Context, conn grpc.ClientConnInterface, o order) (report, error) {
	switch o.action {
	case probeStatus:
		return askStatus(ctx, conn)
	case probePing:
		return askPing(ctx, conn)
	case probeList:
		return askList(ctx, conn)
	case probePadded:
		return askPadded(ctx, conn, o.shape)
	}
	key := e.monitor.cluster.ProbeKey()
	r, err := askRead(ctx, conn, key)
	if rpc.Is(err, rpctypes.ErrGRPCPermissionDenied) {
		e.monitor.cluster.Denied(key)
	}
	return r, err
}

// probeConn times a probe from when it gets a stream, and while nothing explains its silence.
type probeConn struct {
	*connection
	left    func(evidence.Mark)
	timeOut context.CancelFunc

	started bool
	sent    evidence.Mark
}

func (c *probeConn) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	stream, err := c.NewStream(ctx, &grpc.StreamDesc{}, method, opts...)
	if err != nil {
		return err
	}
	sent := c.link.Mark(time.Now())
	if !c.started {
		c.started, c.sent = true, sent
		c.left(sent)
	}
	timeout := wait.Recheck(timing.ProbeTimeout, func() time.Duration {
		left := time.Until(c.link.Flow().WaitingSince(sent, timing.ProbeTimeout).Add(timing.ProbeTimeout))
		if left > 0 && ctx.Err() == nil {
			return left
		}
		c.timeOut()
		return 0
	})
	defer timeout.Stop()
	if err := stream.SendMsg(req); err != nil && err != io.EOF {
		return err
	}
	return stream.RecvMsg(reply)
}

// askPadded sends a request of the shape that is all padding. etcd refuses such a Put or
// Delete for its empty key, and such a Txn does nothing.
func askPadded(ctx context.Context, conn grpc.ClientConnInterface, s rpc.Shape) (report, error) {
	const unusedField = 1000
	req := &emptypb.Empty{}
	req.ProtoReflect().SetUnknown(protowire.AppendBytes(protowire.AppendTag(nil, unusedField, protowire.BytesType), make([]byte, s.Size)))
	err := conn.Invoke(ctx, s.Method.Name, req, &emptypb.Empty{})
	if !rpc.Answered(err) {
		return report{answer: refusal, shape: s}, err
	}
	return report{answer: success, shape: s}, err
}

// askRead needs no privilege: etcd confirms quorum before it checks permissions, so
// a denial is proof too.
func askRead(ctx context.Context, conn grpc.ClientConnInterface, key []byte) (report, error) {
	resp, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: key, CountOnly: true})
	switch known := rpctypes.Error(err); {
	case err == nil || denied(err):
		return report{answer: success, header: headerOf(resp.GetHeader())}, err
	case errors.Is(known, rpctypes.ErrLeaderChanged):
		return report{answer: newLeader}, err
	default:
		return report{answer: refusal, learner: refusedAsLearner(err)}, err
	}
}

func askStatus(ctx context.Context, conn grpc.ClientConnInterface) (report, error) {
	resp, err := pb.NewMaintenanceClient(conn).Status(ctx, &pb.StatusRequest{})
	switch {
	case err == nil:
		h := headerOf(resp.GetHeader())
		h.term = resp.GetRaftTerm()
		return report{
			answer: success, header: h, version: resp.GetVersion(),
			leader: resp.GetLeader(), leaderless: resp.GetLeader() == 0, learner: resp.GetIsLearner(),
		}, nil
	case denied(err) || status.Code(err) == codes.Unimplemented:
		return askUnprivileged(ctx, conn), err
	}
	return report{answer: refusal}, err
}

func askList(ctx context.Context, conn grpc.ClientConnInterface) (report, error) {
	resp, err := pb.NewClusterClient(conn).MemberList(ctx, &pb.MemberListRequest{})
	switch {
	case resp.GetHeader().GetClusterId() != 0:
		return report{answer: success, members: len(resp.GetMembers())}, nil
	case err == nil: // etcd's proxy lists itself
		return report{answer: success}, nil
	case denied(err) || refusedAsLearner(err) || status.Code(err) == codes.Unimplemented:
		return report{answer: success}, err
	}
	return report{answer: refusal}, err
}

// askPing counts any response, an error included, as a sign of life.
func askPing(ctx context.Context, conn grpc.ClientConnInterface) (report, error) {
	_, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{})
	return report{answer: refusal}, err
}

// askUnprivileged learns what it can where Status is for root alone: everything but
// the leader's identity and the version.
func askUnprivileged(ctx context.Context, conn grpc.ClientConnInterface) report {
	var members *pb.MemberListResponse
	var listing sync.WaitGroup
	listing.Go(func() { members, _ = pb.NewClusterClient(conn).MemberList(ctx, &pb.MemberListRequest{}) })
	_, err := askPing(metadata.AppendToOutgoingContext(ctx, rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader), conn)
	listing.Wait()
	return report{
		answer:     success,
		header:     headerOf(members.GetHeader()),
		learner:    refusedAsLearner(err),
		leaderless: errors.Is(rpctypes.Error(err), rpctypes.ErrNoLeader),
	}
}

func refusedAsLearner(err error) bool {
	return rpc.Is(err, rpctypes.ErrGRPCNotSupportedForLearner)
}

// denied goes by the text too, since etcd's proxy passes errors on with the code Unknown.
func denied(err error) bool {
	code := status.Code(err)
	return code == codes.PermissionDenied || code == codes.Unauthenticated || rpc.RefusesToken(err) || rpc.Is(err, rpctypes.ErrGRPCPermissionDenied)
}
