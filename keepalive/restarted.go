package keepalive

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/retry"
)

// restarted is a stream of replies to one request. It starts again on another member
// until the caller has had a message; two members' replies cannot be spliced. If the
// request is a write, it starts again only on proof that it did not run.
type restarted struct {
	journey
	done      func(error)
	request   any
	writes    bool
	leg       *leg
	committed atomic.Bool
	// err is what ended the stream.
	err error
}

func newRestarted(j journey) *restarted {
	s := &restarted{journey: j}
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
	s.writes = retry.IsWrite(s.method, m)
	if s.route.Need != balancer.Stream { // a watch's own read keeps to the watch's member
		s.route.Need = retry.NeedOf(s.method, m)
	}
	if r, ok := s.request.(*pb.RangeRequest); ok && s.method == pb.KV_RangeStream_FullMethodName {
		// The revision comes last, too late to turn a stale answer away.
		if r.Serializable = r.Serializable && !s.caller.MonotonicReads(); !r.Serializable {
			s.route.Need = balancer.Read
		}
	}
	err := s.begin()
	if err != nil {
		err = s.stamp(err, retry.NotApplied)
		s.done(err)
	}
	return err
}

func (s *restarted) stamp(err error, outcome retry.Outcome) error {
	if !s.writes || err == nil {
		return err
	}
	return retry.Stamp(err, outcome)
}

func (s *restarted) begin() error {
	l, err := s.open()
	if err != nil {
		return err
	}
	if err := l.SendMsg(s.request); err != nil && err != io.EOF {
		l.cancel(nil)
		return err
	}
	s.leg = l
	if !s.writes && s.route.Need != balancer.Named {
		s.pool.Go(func() { s.supervise(l) })
	}
	return l.CloseSend()
}

func (s *restarted) supervise(l *leg) {
	if l.route.Need != balancer.Stream {
		defer l.conn.Carry()()
	}
	for {
		v := s.pool.View()
		m, _ := v.Member(l.conn)
		// A transfer under way is left to finish, unless its member can send no more.
		lostAt, dead := l.link.LostAt()
		var lost <-chan time.Time
		if dead = dead && l.link.Retired(); dead && time.Now().Before(lostAt) {
			dead, lost = false, time.After(time.Until(lostAt))
		}
		stuck := dead || m.State == health.Partitioned && !s.finite()
		if why := s.unfit(l, v); why != "" && (!s.committed.Load() || stuck) {
			s.leave(l, why)
			return
		}
		select {
		case <-l.ctx.Done():
			return
		case <-v.Changed():
		case <-lost:
		}
	}
}

func (s *restarted) finite() bool {
	return s.method == pb.Maintenance_Snapshot_FullMethodName || s.method == pb.KV_RangeStream_FullMethodName
}

func (s *restarted) RecvMsg(m any) error {
	if s.leg == nil {
		return status.Error(codes.Internal, "RecvMsg called before the request was sent")
	}
	for s.err == nil {
		err := s.leg.RecvMsg(m)
		if err == nil {
			err = s.leg.accept(m)
		}
		if err == nil {
			s.committed.Store(true)
			if !s.desc.ServerStreams { // nobody will ask for a second message
				s.err = io.EOF
				s.done(nil)
			}
			return nil
		}
		s.leg.cancel(nil)
		switch {
		case err == io.EOF:
		case s.writes && (s.committed.Load() || s.caller.Judge(s.method, s.request, s.opts, err).Outcome != retry.NotApplied):
			err = s.stamp(err, retry.Unknown)
		case !s.committed.Load():
			if err = s.recover(s.leg, err); err == nil {
				err = s.begin()
			}
			err = s.stamp(err, retry.NotApplied)
		case errors.As(context.Cause(s.leg.ctx), &moveOn{}):
			err = status.Errorf(codes.Unavailable, "outrigger: %s failed in the middle of the stream", s.leg.conn.Name())
		case s.ended() != nil:
			err = s.ended()
		}
		if s.err = err; err != nil {
			s.done(err)
		}
	}
	return s.err
}

func (*restarted) CloseSend() error { return nil }

func (s *restarted) Context() context.Context { return s.ctx }

func (s *restarted) Header() (metadata.MD, error) {
	if s.leg == nil {
		return nil, nil
	}
	return s.leg.Header()
}

func (s *restarted) Trailer() metadata.MD {
	if s.leg == nil {
		return nil
	}
	return s.leg.Trailer()
}
