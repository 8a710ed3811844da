package keepalive

import (
	"context"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// This file is the caller's side of a resumed stream: grpc.ClientStream.

func (s *resumed[Req, Resp, P]) SendMsg(m any) error {
	req, ok := m.(*Req)
	if !ok {
		return status.Errorf(codes.Internal, "outrigger: %s takes %T, not %T", s.method.Name, req, m)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.err == nil && s.protocol.full(req) {
		s.room.Wait()
	}
	switch {
	case s.sendClosed:
		return status.Error(codes.Internal, "SendMsg called after CloseSend")
	case s.err != nil:
		return io.EOF
	}
	s.protocol.request(req)
	s.notify()
	return nil
}

func (s *resumed[Req, Resp, P]) RecvMsg(m any) error {
	resp, ok := m.(*Resp)
	if !ok {
		return status.Errorf(codes.Internal, "outrigger: %s gives %T, not %T", s.method.Name, resp, m)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	box := s.protocol.box()
	for len(box.toCaller) == 0 {
		if s.err != nil {
			return s.err
		}
		s.readable.Wait()
	}
	s.handOver(resp, popFront(&box.toCaller))
	if len(box.toCaller) == readAhead/2 {
		s.room.Broadcast()
	}
	return nil
}

func (s *resumed[Req, Resp, P]) CloseSend() error {
	s.locked(func() {
		s.sendClosed = true
		s.notify()
	})
	return nil
}

func (s *resumed[Req, Resp, P]) Context() context.Context { return s.ctx }

func (s *resumed[Req, Resp, P]) latestAttempt() (a *attempt) {
	s.locked(func() { a = s.last })
	return a
}

func (s *resumed[Req, Resp, P]) Header() (metadata.MD, error) { return s.latestAttempt().Header() }

func (s *resumed[Req, Resp, P]) Trailer() metadata.MD { return s.latestAttempt().Trailer() }

// refused is a stream that etcd would turn away. That error comes from RecvMsg, where
// clientv3 acts on it; one from opening the stream it would retry for ever.
type refused struct {
	ctx context.Context
	err error
}

func (refused) SendMsg(any) error            { return nil }
func (r refused) RecvMsg(any) error          { return r.err }
func (refused) CloseSend() error             { return nil }
func (r refused) Context() context.Context   { return r.ctx }
func (refused) Header() (metadata.MD, error) { return nil, nil }
func (refused) Trailer() metadata.MD         { return nil }
