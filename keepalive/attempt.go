package keepalive

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/retry"
)

// stream is a caller's stream as a succession of attempts, each on one member.
type stream struct {
	*opener
	ctx      context.Context
	desc     *grpc.StreamDesc
	method   *rpc.Method
	streamer grpc.Streamer
	opts     []grpc.CallOption
	route    pool.Route

	// failures counts the attempts since the last that made progress.
	failures int
	refusals channel.Refusals
	oversize oversize
}

// attempt is one gRPC stream to one member.
type attempt struct {
	grpc.ClientStream
	ctx    context.Context
	cancel context.CancelCauseFunc

	conn  *pool.Conn
	link  *evidence.Link
	route pool.Route
	token string
	// member and term are as they stood when the attempt opened.
	member health.Member
	term   uint64
	// avoid makes the next attempt avoid this member although it may be healthy.
	avoid bool
}

// failover ends an attempt but not the stream. A cause makes the next attempt wait a little.
type failover struct {
	cause error
	// avoid sends the next attempt to another member.
	avoid bool
}

func (m failover) Error() string { return "outrigger: moving the stream" }

// fatal ends the stream with its error, whatever the table of errors says.
type fatal struct{ error }

// next starts the next attempt, once a member is fit for it.
func (s *stream) next() (*attempt, error) {
	for {
		conn, err := s.Pool.Await(s.ctx, s.route)
		if err != nil {
			return nil, err
		}
		v := s.Pool.View()
		a := &attempt{conn: conn, link: conn.Link(), route: s.route, token: s.Token(s.ctx), term: v.Term}
		a.member, _ = v.Member(conn)
		a.ctx, a.cancel = context.WithCancelCause(s.ctx)
		directed := &pool.Directed{Context: s.Outgoing(a.ctx, a.token, false), Conn: conn, Link: a.link}
		if s.route.Need == rpc.NeedStream {
			// Before it opens, so that streams which open together see each other.
			context.AfterFunc(a.ctx, conn.Carry())
		}
		if a.ClientStream, err = s.streamer(directed, s.desc, s.ClientConn, s.method.Name, s.opts...); err == nil {
			return a, nil
		}
		a.cancel(nil)
		if err := s.recover(a, err); err != nil {
			return nil, err
		}
	}
}

// oversize counts the tries for a message above the caller's limit. It is worth some, since
// etcd does not split the events that are ready before it has answered the create.
type oversize struct {
	tries int
	// last is the latest error, which names the size, and progressed whether the caller has gained since.
	last       string
	progressed bool
}

// tryAgain counts a try. Other watches' progress does not excuse a message that keeps coming back.
func (o *oversize) tryAgain(err error) bool {
	const maxTries = 3
	if o.progressed && err.Error() != o.last {
		o.tries = 0
	}
	o.tries, o.last, o.progressed = o.tries+1, err.Error(), false
	return o.tries <= maxTries
}

// recover deals with the error that ended an attempt. It returns nil if there is to be another.
func (s *stream) recover(a *attempt, err error) error {
	if ended := s.ended(); ended != nil {
		return ended
	}
	if last, ok := errors.AsType[fatal](err); ok {
		return last.error
	}
	s.route.Avoid, s.route.Resuming = nil, true
	var move failover
	if errors.As(context.Cause(a.ctx), &move) || errors.As(err, &move) {
		if a.avoid || move.avoid {
			s.route.Avoid = []*pool.Conn{a.conn}
		}
		if move.cause == nil {
			return nil
		}
		err = move.cause
	}
	switch action := rpc.RuleFor(err).Action; {
	case action == rpc.LogIn:
		elsewhere, err := s.LogIn(s.ctx, &s.refusals, a.token, err)
		if elsewhere {
			s.route.Avoid = []*pool.Conn{a.conn}
		}
		return err
	case s.method.Kind == rpc.Resumed && rpc.ExceedsReceiveLimit(err):
		if s.oversize.tryAgain(err) {
			return nil
		}
		return err
	case action == rpc.Return && err != io.EOF || s.Pool.RefusedByAll(s.ctx, s.route.Need, err):
		return err
	}
	a.conn.FailedWith(err)
	s.report(retry.Event{Kind: retry.StreamMoved, Method: s.method.Name, Endpoint: a.conn.Name(), Err: err})
	s.route.Avoid = []*pool.Conn{a.conn}
	s.failures++
	return s.Backoff(s.ctx, s.failures-1)
}

// accept hands a message's header to the monitor, and wipes a message from another cluster.
func (a *attempt) accept(message any) error {
	if a.conn.Heard(rpc.HeaderOf(message), false) {
		return nil
	}
	return a.conn.RejectForeign(message)
}

// steadyRoute is the route to the member where the stream belongs when all is well.
func (a *attempt) steadyRoute() pool.Route {
	r := a.route
	r.Avoid, r.Current = nil, a.conn
	return r
}

// unfit says why the attempt should end, or returns "".
func (s *stream) unfit(a *attempt, v *pool.View) string {
	m, listed := v.Member(a.conn)
	switch {
	case !listed:
		return "its endpoint was removed"
	case m.State == health.Unreachable || m.State == health.Foreign || m.State == health.Standby:
		return "its member is " + m.State.String()
	case a.link.Retired():
		return "its connection was replaced"
	case m.State.Out() && v.Quorum == health.Proven:
		return "its member is " + m.State.String()
	case v.Leaderless && rpc.RequiresLeader(s.ctx):
		return "no member has a leader"
	}
	return ""
}
