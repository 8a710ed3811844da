package keepalive

import (
	"context"
	"errors"
	"io"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
)

// restarted is a stream of replies to one request. It starts again on another member
// until the caller has had a message; two members' replies cannot be spliced.
type restarted struct {
	journey
	done      func(error)
	request   any
	leg       *leg
	committed atomic.Bool
	// err is what ended the stream.
	err error
}

func (s *restarted) SendMsg(m any) error {
	if s.request != nil {
		return status.Error(codes.Internal, "SendMsg called twice on a stream that takes one request")
	}
	s.request = m
	if message, ok := m.(proto.Message); ok {
		s.request = proto.Clone(message)
	}
	if r, ok := s.request.(*pb.RangeRequest); ok {
		// The revision comes last, too late to turn a stale answer away.
		if r.Serializable = r.Serializable && !s.caller.MonotonicReads(); !r.Serializable {
			s.route.Need = balancer.Read
		}
	}
	err := s.begin()
	if err != nil {
		s.done(err)
	}
	return err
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
	s.pool.Go(func() { s.supervise(l) })
	return l.CloseSend()
}

func (s *restarted) supervise(l *leg) {
	defer l.conn.Carry()()
	for {
		v := s.pool.View()
		m, _ := v.Member(l.conn)
		// A transfer under way is left to finish, unless its member can send no more.
		stuck := m.Silences != l.member.Silences || m.State == health.Partitioned && !s.finite()
		if why := s.unfit(l, v); why != "" && (!s.committed.Load() || stuck) {
			s.leave(l, why)
			return
		}
		select {
		case <-l.ctx.Done():
			return
		case <-v.Changed():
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
			return nil
		}
		s.leg.cancel(nil)
		switch {
		case err == io.EOF:
		case !s.committed.Load():
			if err = s.recover(s.leg, err); err == nil {
				err = s.begin()
			}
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
