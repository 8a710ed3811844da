package keepalive

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/balancer"
)

const (
	// readAhead is how many messages wait for a slow caller before the leg is no
	// longer read, and gRPC's flow control pushes back on the server.
	readAhead = 16
	// maxPending is how many of a caller's requests may lack an answer before SendMsg blocks.
	maxPending = 1 << 16
)

// mailbox is what a protocol has to say in each direction.
type mailbox[Req, Resp any] struct {
	toServer []*Req
	toCaller []*Resp
}

func popFront[T any](queue *[]T) T {
	var zero T
	first := (*queue)[0]
	(*queue)[0] = zero
	if len(*queue) == 1 {
		*queue = (*queue)[:0] // keeps the slot, so a queue that stays short never allocates
	} else {
		*queue = (*queue)[1:]
	}
	return first
}

// protocol is what differs between watch and lease streams. All but vet run under the stream's lock.
type protocol[Req, Resp any] interface {
	box() *mailbox[Req, Resp]
	// full reports whether the caller must wait before req is taken.
	full(req *Req) bool
	request(*Req)
	// begin queues what a new leg must be told.
	begin(*leg)
	// vet may make calls of its own before resp goes to reply.
	vet(l *leg, resp *Resp, locked func(func())) error
	reply(*Resp) error
	// check does what is due. It returns when to be called next, or a reason to leave the leg.
	check(now time.Time, l *leg, v *balancer.View) (wake time.Time, move string)
	// wantsCheck reports whether something has come up that check has yet to time.
	wantsCheck() bool
	// finished reports whether the stream ends here if the caller has closed its side.
	finished() bool
}

type response[Resp any] interface {
	*Resp
	GetHeader() *pb.ResponseHeader
}

// resumed is a stream that the caller sees unbroken, however many legs it takes.
// One goroutine reads the leg; a second runs while there is something to send.
type resumed[Req, Resp any, P response[Resp]] struct {
	journey
	// handOver moves a response into the caller's message without copying its contents.
	handOver func(to, from *Resp)

	// mu guards the protocol and the fields below. It is taken before the monitor's lock.
	mu       sync.Mutex
	protocol protocol[Req, Resp]
	// leg is nil between legs, and last is the latest there was.
	leg, last           *leg
	sending, sendClosed bool
	senders             sync.WaitGroup
	err                 error
	// alarm and unwatchView belong to supervise.
	alarm       *time.Timer
	unwatchView func() bool
	// readable wakes RecvMsg; room wakes the reader of the leg and SendMsg.
	readable, room sync.Cond
}

// start opens the first leg, so that its failure is the error of opening the stream.
func (s *resumed[Req, Resp, P]) start(done func(error)) error {
	s.readable.L, s.room.L, s.unwatchView = &s.mu, &s.mu, func() bool { return false }
	s.alarm = time.AfterFunc(time.Hour, s.supervise)
	s.alarm.Stop()
	l, err := s.open()
	if err == nil {
		s.last = l
		if s.pool.Go(func() { done(s.run(l)) }) {
			return nil
		}
		l.cancel(nil)
		err = s.ended()
	}
	done(err)
	return err
}

func (s *resumed[Req, Resp, P]) run(l *leg) (err error) {
	for err == nil {
		err = s.serve(l)
		if s.locked(func() { s.leg = nil }); err == errFinished {
			err = io.EOF
		} else if err = s.recover(l, err); err == nil {
			l, err = s.open()
		}
	}
	s.locked(func() {
		s.err = err
		s.readable.Broadcast()
		s.room.Broadcast()
	})
	return err
}

// errFinished ends a stream whose caller has closed its side and had all its answers.
var errFinished = status.Error(codes.OutOfRange, "outrigger: the stream is finished")

// serve returns the error that ended the leg, once the leg's goroutines have ended too.
func (s *resumed[Req, Resp, P]) serve(l *leg) error {
	s.locked(func() {
		s.leg, s.last = l, l
		s.protocol.begin(l)
	})
	s.supervise()
	stopWaking := context.AfterFunc(l.ctx, s.supervise) // for a reader that waits for room
	err := s.read(l)
	stopWaking()
	s.locked(func() {
		l.cancel(nil) // under the lock, so that no sender or alarm starts afterwards
		s.alarm.Stop()
		s.unwatchView()
	})
	s.senders.Wait()
	if context.Cause(l.ctx) == errFinished {
		return errFinished
	}
	return err
}

func (s *resumed[Req, Resp, P]) read(l *leg) error {
	locked := s.locked
	var room bool
	for locked(func() { room = s.awaitRoom(l) }); room; {
		resp := new(Resp)
		if err := l.RecvMsg(resp); err != nil {
			return err
		}
		if err := l.accept(P(resp)); err != nil {
			return err
		}
		if err := s.protocol.vet(l, resp, locked); err != nil {
			return err
		}
		s.mu.Lock()
		err := s.protocol.reply(resp)
		s.settle()
		room = err == nil && s.awaitRoom(l)
		s.mu.Unlock()
		if _, moving := errors.AsType[moveOn](err); moving {
			return err
		} else if err != nil {
			return final{err}
		}
		s.failures, s.refusals = 0, 0
	}
	return status.FromContextError(l.ctx.Err()).Err()
}

// awaitRoom returns false if the leg ends before the caller makes room. What gRPC still
// holds of that leg is then dropped, or each move would add to the backlog.
func (s *resumed[Req, Resp, P]) awaitRoom(l *leg) bool {
	for len(s.protocol.box().toCaller) >= readAhead {
		if l.ctx.Err() != nil {
			return false
		}
		s.room.Wait()
	}
	return true
}

// supervise leaves the leg if that is due, and books its own next run: at the protocol's
// next deadline, or at the next change of view. A stream at rest thus needs no goroutine for it.
func (s *resumed[Req, Resp, P]) supervise() {
	s.mu.Lock()
	defer s.mu.Unlock()
	l, v := s.leg, s.pool.View()
	if l == nil || l.ctx.Err() != nil {
		s.room.Broadcast()
		return
	}
	var wake time.Time
	move := s.unfit(l, v)
	if move == "" {
		wake, move = s.protocol.check(time.Now(), l, v)
	}
	if move != "" {
		s.leave(l, move)
		return
	}
	s.unwatchView()
	s.unwatchView = v.AfterChange(s.supervise)
	if s.alarm.Stop(); !wake.IsZero() {
		s.alarm.Reset(time.Until(wake))
	}
	s.settle()
}

func (s *resumed[Req, Resp, P]) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// settle wakes whoever has work after a step of the protocol.
func (s *resumed[Req, Resp, P]) settle() {
	box, l := s.protocol.box(), s.leg
	if len(box.toCaller) > 0 {
		s.readable.Signal()
	}
	s.room.Broadcast()
	if l == nil || l.ctx.Err() != nil {
		return
	}
	if s.sendClosed && s.protocol.finished() {
		l.cancel(errFinished)
		return
	}
	if len(box.toServer) > 0 && !s.sending {
		s.sending = true
		s.senders.Go(func() { s.flush(l) })
	}
	if s.protocol.wantsCheck() {
		s.alarm.Reset(0)
	}
}

// flush sends on a goroutine of its own, since a leg that is stuck must hold up
// neither the caller nor its own replacement. Errors reach the reader of the leg.
func (s *resumed[Req, Resp, P]) flush(l *leg) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for box := s.protocol.box(); len(box.toServer) > 0 && l.ctx.Err() == nil; {
		req := popFront(&box.toServer)
		s.mu.Unlock()
		_ = l.SendMsg(req)
		s.mu.Lock()
	}
	s.sending = false
}
