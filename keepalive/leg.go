package keepalive

import (
	"context"
	"errors"
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/retry"
)

// journey is a caller's stream as a succession of legs, each on one member.
type journey struct {
	*Streams
	ctx      context.Context
	desc     *grpc.StreamDesc
	method   string
	streamer grpc.Streamer
	opts     []grpc.CallOption
	route    balancer.Route

	// failures and refusals count the legs in a row that failed, and that were refused a token.
	failures, refusals int
}

// leg is one gRPC stream to one member.
type leg struct {
	grpc.ClientStream
	ctx    context.Context
	cancel context.CancelCauseFunc

	conn  *balancer.Conn
	link  *health.Link
	route balancer.Route
	token string
	// member and term are as they stood when the leg opened.
	member health.Member
	term   uint64
	// shunned makes the next leg avoid this member although it may be healthy.
	shunned bool
}

// moveOn ends a leg but not the journey. A cause makes the next leg wait a little.
type moveOn struct{ cause error }

func (m moveOn) Error() string { return "outrigger: moving the stream" }

// final ends the journey with its error, whatever the table of errors says.
type final struct{ error }

// open starts the next leg, once a member is fit for it.
func (j *journey) open() (*leg, error) {
	for {
		conn, err := j.pool.Await(j.ctx, j.route)
		if err != nil {
			return nil, err
		}
		v := j.pool.View()
		l := &leg{conn: conn, link: conn.Link(), route: j.route, token: j.caller.Token(j.ctx), term: v.Term}
		l.member, _ = v.Member(conn)
		l.ctx, l.cancel = context.WithCancelCause(j.ctx)
		directed := &balancer.Directed{Context: j.caller.Outgoing(l.ctx, l.token, false), Conn: conn, Link: l.link}
		if j.route.Need == balancer.Stream {
			// Before it opens, so that streams which open together see each other.
			context.AfterFunc(l.ctx, conn.Carry())
		}
		if l.ClientStream, err = j.streamer(directed, j.desc, j.cc, j.method, j.opts...); err == nil {
			return l, nil
		}
		l.cancel(nil)
		if err := j.recover(l, err); err != nil {
			return nil, err
		}
	}
}

// recover deals with the error that ended a leg. It returns nil if there is to be another.
func (j *journey) recover(l *leg, err error) error {
	if ended := j.ended(); ended != nil {
		return ended
	}
	if last, ok := errors.AsType[final](err); ok {
		return last.error
	}
	j.route.Avoid, j.route.Resuming = nil, true
	var move moveOn
	if errors.As(context.Cause(l.ctx), &move) || errors.As(err, &move) {
		if l.shunned {
			j.route.Avoid = []*balancer.Conn{l.conn}
		}
		if move.cause == nil {
			return nil
		}
		err = move.cause
	}
	switch action := retry.RuleFor(err).Action; {
	case action == retry.LogIn:
		j.refusals++
		return j.caller.LogIn(j.ctx, l.token, err, j.refusals)
	case action == retry.Return && err != io.EOF:
		return err
	}
	l.conn.Failed("a stream failed")
	j.caller.Report(retry.Event{Kind: retry.StreamMoved, Method: j.method, Endpoint: l.conn.Name(), Err: err})
	j.route.Avoid = []*balancer.Conn{l.conn}
	if j.failures++; j.failures == 1 {
		return nil
	}
	return j.caller.Backoff(j.ctx, j.failures-1)
}

// accept hands a message's header to the monitor, and wipes a message from another cluster.
func (l *leg) accept(message any) error {
	var header *pb.ResponseHeader
	switch m := message.(type) {
	case *pb.RangeStreamResponse:
		header = m.GetRangeResponse().GetHeader()
	case interface{ GetHeader() *pb.ResponseHeader }:
		header = m.GetHeader()
	}
	if l.conn.Heard(header, false) {
		return nil
	}
	if m, ok := message.(proto.Message); ok {
		proto.Reset(m)
	}
	return status.Errorf(codes.Unavailable, "outrigger: %s answered for another cluster, %x", l.conn.Name(), header.GetClusterId())
}

// home is the route to the member where the stream belongs when all is well.
func (l *leg) home() balancer.Route {
	r := l.route
	r.Avoid, r.Carrier = nil, l.conn
	return r
}

// unfit says why the leg should end, or returns "".
func (j *journey) unfit(l *leg, v *balancer.View) string {
	m, listed := v.Member(l.conn)
	switch {
	case !listed:
		return "its endpoint was removed"
	case m.State == health.Unreachable || m.State == health.Foreign || m.State == health.Standby:
		return "its member is " + m.State.String()
	case l.link.Retired():
		return "its connection was replaced"
	case m.State.Out() && v.Quorum == health.Proven:
		return "its member is " + m.State.String()
	case v.Leaderless && balancer.RequiresLeader(j.ctx):
		return "no member has a leader"
	}
	return ""
}
