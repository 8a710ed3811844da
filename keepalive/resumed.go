package keepalive

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/wait"
)

const (
	// readAhead is how many messages wait for a slow caller before the attempt is no
	// longer read, and gRPC's flow control pushes back on the server.
	readAhead = 16
	// maxPending is how many of a caller's requests may lack an answer before SendMsg blocks.
	maxPending = 1 << 16
)

// outbox is what a protocol has to say in each direction.
type outbox[Req, Resp any] struct {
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

// protocol is what differs between watch and lease streams. All but verify run under the stream's lock.
type protocol[Req, Resp any] interface {
	box() *outbox[Req, Resp]
	// full reports whether the caller must wait before req is taken.
	full(req *Req) bool
	request(*Req)
	// begin queues what a new attempt must be told.
	begin(*attempt)
	// verify may make calls of its own before resp goes to reply.
	verify(a *attempt, resp *Resp, locked func(func())) error
	// reply reports whether the caller has gained by the message.
	reply(*Resp) (progress bool, err error)
	// check does what is due. It returns when to be called next, or a reason to leave the attempt.
	check(now time.Time, a *attempt, v *pool.View) (wake time.Time, move string)
	// wantsCheck reports whether something has come up that check has yet to time.
	wantsCheck() bool
	// finished reports whether the stream ends here if the caller has closed its side.
	finished() bool
}

type response[Resp any] interface {
	*Resp
	GetHeader() *pb.ResponseHeader
}

// resumed is a stream that the caller sees unbroken, however many attempts it takes.
// One goroutine reads the attempt; a second runs while there is something to send.
type resumed[Req, Resp any, P response[Resp]] struct {
	stream
	// handOver moves a response into the caller's message without copying its contents.
	handOver func(to, from *Resp)

	// mu guards the protocol and the fields below. It is taken before the monitor's lock.
	mu       sync.Mutex
	protocol protocol[Req, Resp]
	// attempt is nil between attempts, and last is the latest there was.
	attempt, last       *attempt
	sending, sendClosed bool
	senders             sync.WaitGroup
	err                 error
	// timer and unwatchView belong to supervise.
	timer       *time.Timer
	unwatchView func() bool
	// readable wakes RecvMsg; room wakes the reader of the attempt and SendMsg.
	readable, room sync.Cond
}

// start opens the first attempt, so that its failure is the error of opening the stream.
func (s *resumed[Req, Resp, P]) start(done func(error)) (grpc.ClientStream, error) {
	s.readable.L, s.room.L, s.unwatchView = &s.mu, &s.mu, func() bool { return false }
	s.timer = wait.Timer(s.supervise)
	a, err := s.next()
	if err == nil {
		s.last = a
		if s.Pool.Go(func() { done(s.run(a)) }) {
			return s, nil
		}
		a.cancel(nil)
		err = s.ended()
	}
	done(err)
	if rpc.RefusedOnArrival(err) {
		return refused{s.ctx, err}, nil
	}
	return nil, err
}

func (s *resumed[Req, Resp, P]) run(a *attempt) (err error) {
	for err == nil {
		began := time.Now()
		err = s.serve(a)
		if time.Since(began) > 2*timing.MaxBackoff { // a quiet stream has nothing else to show
			s.failures, s.oversize = 0, oversize{}
		}
		s.locked(func() { s.attempt = nil })
		if err == errFinished {
			err = io.EOF
		} else if err = s.recover(a, err); err == nil {
			a, err = s.next()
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

// serve returns the error that ended the attempt, once the attempt's goroutines have ended too.
func (s *resumed[Req, Resp, P]) serve(a *attempt) error {
	s.locked(func() {
		s.attempt, s.last = a, a
		s.protocol.begin(a)
	})
	s.supervise()
	stopWaking := context.AfterFunc(a.ctx, s.supervise) // for a reader that waits for room
	err := s.read(a)
	stopWaking()
	s.locked(func() {
		a.cancel(nil) // under the lock, so that no sender or timer starts afterwards
		s.timer.Stop()
		s.unwatchView()
	})
	s.senders.Wait()
	if context.Cause(a.ctx) == errFinished {
		return errFinished
	}
	return err
}

func (s *resumed[Req, Resp, P]) read(a *attempt) error {
	locked := s.locked
	var room bool
	locked(func() { room = s.awaitRoom(a) })
	for room {
		resp := new(Resp)
		if err := a.RecvMsg(resp); err != nil {
			return err
		}
		if err := a.accept(P(resp)); err != nil {
			return err
		}
		if err := s.protocol.verify(a, resp, locked); err != nil {
			return err
		}
		s.mu.Lock()
		progress, err := s.protocol.reply(resp)
		s.notify()
		room = err == nil && s.awaitRoom(a)
		s.mu.Unlock()
		if _, moving := errors.AsType[failover](err); moving {
			return err
		} else if err != nil {
			return fatal{err}
		}
		s.refusals = channel.Refusals{}
		if progress {
			s.failures, s.oversize.progressed = 0, true
		}
	}
	return status.FromContextError(a.ctx.Err()).Err()
}

// awaitRoom returns false if the attempt ends before the caller makes room. What gRPC still
// holds of that attempt is then dropped, or each move would add to the backlog.
func (s *resumed[Req, Resp, P]) awaitRoom(a *attempt) bool {
	for len(s.protocol.box().toCaller) >= readAhead {
		if a.ctx.Err() != nil {
			return false
		}
		s.room.Wait()
	}
	return true
}

// supervise leaves the attempt if that is due, and books its own next run: at the protocol's
// next deadline, or at the next change of view. A stream at rest thus needs no goroutine for it.
func (s *resumed[Req, Resp, P]) supervise() {
	s.mu.Lock()
	defer s.mu.Unlock()
	a, v := s.attempt, s.Pool.View()
	if a == nil || a.ctx.Err() != nil {
		s.room.Broadcast()
		return
	}
	var wake time.Time
	move := s.unfit(a, v)
	if move == "" {
		wake, move = s.protocol.check(time.Now(), a, v)
	}
	if move != "" {
		s.leave(a, move)
		return
	}
	s.unwatchView()
	s.unwatchView = v.AfterChange(s.supervise)
	s.timer.Stop()
	if !wake.IsZero() {
		s.timer.Reset(time.Until(wake))
	}
	s.notify()
}

func (s *resumed[Req, Resp, P]) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// notify wakes whoever has work after a step of the protocol.
func (s *resumed[Req, Resp, P]) notify() {
	box, a := s.protocol.box(), s.attempt
	if len(box.toCaller) > 0 {
		s.readable.Signal()
	}
	s.room.Broadcast()
	if a == nil || a.ctx.Err() != nil {
		return
	}
	if s.sendClosed && s.protocol.finished() {
		a.cancel(errFinished)
		return
	}
	if len(box.toServer) > 0 && !s.sending {
		s.sending = true
		s.senders.Go(func() { s.flush(a) })
	}
	if s.protocol.wantsCheck() {
		s.timer.Reset(0)
	}
}

// flush sends on a goroutine of its own, since an attempt that is stuck must hold up
// neither the caller nor its own replacement. Errors reach the reader of the attempt.
func (s *resumed[Req, Resp, P]) flush(a *attempt) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for box := s.protocol.box(); len(box.toServer) > 0 && a.ctx.Err() == nil; {
		req := popFront(&box.toServer)
		s.mu.Unlock()
		_ = a.SendMsg(req)
		s.mu.Lock()
	}
	s.sending = false
}
