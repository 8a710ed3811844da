package keepalive

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/retry"
)

// restarted is a stream of replies to one request. It starts again on another member
// until the caller has had a message; two members' replies cannot be spliced. If the
// request is a write, it starts again only on proof that it did not run.
type restarted struct {
	stream
	done      func(error)
	request   any
	plan      rpc.Plan
	attempt   *attempt
	committed atomic.Bool
	// outcome covers the attempts that were repeated.
	outcome retry.Outcome
	// err is what ended the stream.
	err error
}

func newRestarted(base stream) *restarted {
	s := &restarted{stream: base, outcome: retry.NotApplied}
	s.done = s.own()
	context.AfterFunc(s.ctx, func() { s.done(s.ended()) }) // the caller need not read to the end
	return s
}

func (s *restarted) SendMsg(m any) error {
	if s.request != nil {
		return status.Error(codes.Internal, "SendMsg called twice on a stream that takes one request")
	}
	s.request = m
	if message, ok := m.(proto.Message); ok {
		s.request = proto.Clone(message)
	}
	if r, ok := s.request.(*pb.RangeRequest); ok && s.method.Kind == rpc.Restarted && s.cfg.MonotonicReads {
		r.Serializable = false // the revision comes last, too late to turn a stale answer away
	}
	s.plan = rpc.PlanFor(s.method.Name, s.request)
	if s.route.Need != rpc.NeedStream { // a watch's own read keeps to the watch's member
		s.route.Need = s.plan.Need
	}
	err := s.begin()
	if err != nil {
		err = s.stamp(err, retry.NotApplied)
		s.done(err)
	}
	if rpc.RefusedOnArrival(err) {
		s.err = err // as etcd's own would, it comes from RecvMsg
		return nil
	}
	return err
}

func (s *restarted) stamp(err error, outcome retry.Outcome) error {
	if s.plan.Repeatable() || err == nil {
		return err
	}
	return rpc.Stamp(err, outcome)
}

func (s *restarted) begin() error {
	a, err := s.next()
	if err != nil {
		return err
	}
	if err := a.SendMsg(s.request); err != nil && err != io.EOF {
		a.cancel(nil)
		return err
	}
	s.attempt = a
	if s.plan.Repeatable() && s.route.Need != rpc.NeedNamed {
		s.Pool.Go(func() { s.supervise(a) })
	}
	return a.CloseSend()
}

func (s *restarted) supervise(a *attempt) {
	if a.route.Need != rpc.NeedStream {
		defer a.conn.Carry()()
	}
	for {
		v := s.Pool.View()
		m, _ := v.Member(a.conn)
		// A transfer under way is left to finish, unless its member can send no more.
		lostAt, dead := a.link.LostAt()
		var lost <-chan time.Time
		dead = dead && a.link.Retired()
		if dead && time.Now().Before(lostAt) {
			dead, lost = false, time.After(time.Until(lostAt))
		}
		stuck := dead || m.State == health.Partitioned && !s.method.Has(rpc.Finite)
		if why := s.unfit(a, v); why != "" && (!s.committed.Load() || stuck) {
			s.leave(a, why)
			return
		}
		select {
		case <-a.ctx.Done():
			return
		case <-v.Changed():
		case <-lost:
		}
	}
}

func (s *restarted) RecvMsg(m any) error {
	if s.attempt == nil && s.err == nil {
		return status.Error(codes.Internal, "RecvMsg called before the request was sent")
	}
	for s.err == nil {
		err := s.attempt.RecvMsg(m)
		if err == nil {
			err = s.attempt.accept(m)
		}
		if err == nil {
			s.committed.Store(true)
			if !s.desc.ServerStreams { // nobody will ask for a second message
				s.err = io.EOF
				s.done(nil)
			}
			return nil
		}
		s.attempt.cancel(nil)
		if err == io.EOF && s.mayHideRefusal() {
			err = rpctypes.ErrGRPCInvalidAuthToken
		}
		switch {
		case err == io.EOF:
		case !s.plan.Repeatable() && (s.committed.Load() || !s.mayRepeat(err)):
			err = s.stamp(err, retry.Unknown)
		case !s.committed.Load():
			if err = s.recover(s.attempt, err); err == nil {
				err = s.begin()
			}
			err = s.stamp(err, s.outcome)
		case errors.As(context.Cause(s.attempt.ctx), &failover{}):
			err = status.Errorf(codes.Unavailable, "outrigger: %s failed in the middle of the stream", s.attempt.conn.Name())
		case s.ended() != nil:
			err = s.ended()
		}
		s.err = err
		if err != nil {
			s.done(err)
		}
	}
	return s.err
}

// mayRepeat judges the error of a write.
func (s *restarted) mayRepeat(err error) bool {
	rule := s.Judge(&s.plan, s.request, s.opts, err)
	if rule.Reenter {
		s.outcome = retry.Unknown
	}
	return rule.Reenter || rule.Outcome == retry.NotApplied
}

// mayHideRefusal reports whether a stream that has ended without a word is worth a new token.
func (s *restarted) mayHideRefusal() bool {
	return s.method.Has(rpc.HidesRefusals) && !s.committed.Load() && s.attempt.token != "" && !s.refusals.Renewed()
}

func (*restarted) CloseSend() error { return nil }

func (s *restarted) Context() context.Context { return s.ctx }

func (s *restarted) Header() (metadata.MD, error) {
	if s.attempt == nil {
		return nil, nil
	}
	return s.attempt.Header()
}

func (s *restarted) Trailer() metadata.MD {
	if s.attempt == nil {
		return nil
	}
	return s.attempt.Trailer()
}
