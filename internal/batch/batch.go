// Package batch lets calls that are waiting share a request: small reads as one read-only Txn,
// identical reads as one read, and Puts or Deletes of distinct keys as one Txn.
//
// A call joins only a batch that has not left, so it takes effect after it began.
package batch

import (
	"context"
	"runtime"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/unary"
)

// batch is the calls that share one request. The request is sent on a goroutine of its
// own, and ends only when all the callers have gone.
type batch struct {
	lane *lane
	// template is the first caller's request, which speaks for all in what the lane's key holds.
	template unary.Request
	metadata metadata.MD
	opened   time.Time
	// leave is closed when the batch takes no more calls, and done when the fields after it are final.
	leave, done chan struct{}
	result      unary.Result
	reply       proto.Message
	// consulted is what the request's context was asked for.
	consulted []any

	// The rest is guarded by the batcher's lock.
	members []*member
	// ops counts the operations that the members have brought, and bytes their size.
	ops, bytes int
	// keys has the keys that are written, or for a read that of a Get, with its member.
	keys map[string]*member
	// present counts the callers that have yet to take their answer or give up.
	present int
	cancel  context.CancelFunc
	// sent counts the attempts that are not known to have been refused.
	sent int
	// withdrawn is set if a caller has been told that its write was not applied, while the request still holds it.
	withdrawn bool
	// retrying counts the callers that have yet to try alone after a failure, and ownFailure is whether one has failed too.
	retrying   int
	ownFailure bool
}

// member is one call in a batch.
type member struct {
	ctx context.Context
	// ops are copies, since a caller that gives up may reuse its request.
	ops      []*pb.RequestOp
	attempts unary.AttemptLog
	deadline time.Time
	// same is the member whose identical read answers this one too, and shared marks both.
	same   *member
	shared bool
	// first is the index of its first operation in the request.
	first int
	gone  bool
}

// run waits for others to join, and sends the batch.
func (b *batch) run(wait time.Duration) {
	l := b.lane
	defer close(b.done)
	if wait == 0 {
		runtime.Gosched() // lets in the callers that are ready to run, and costs an idle client nothing
	} else {
		timer := time.NewTimer(wait)
		select {
		case <-b.leave:
		case <-timer.C:
		}
		timer.Stop()
	}
	for {
		anonymous := &anonymousContext{Context: context.Background()}
		request, cancel := b.build(anonymous)
		if request == nil {
			return
		}
		if l.kind.writes() && !b.mayWrite(request, anonymous) {
			cancel()
			b.result = unary.Result{Err: errPersonal}
			return
		}
		sent := time.Now()
		b.result = l.next.Send(request)
		cancel()
		if b.result.Err != unary.ErrWithdrawn {
			b.consulted = anonymous.consulted()
			l.learn(b, request, time.Since(sent))
			return
		}
	}
}

// build closes the batch, and returns the request for the callers that are still there, or nil if none is.
func (b *batch) build(base context.Context) (*unary.Request, context.CancelFunc) {
	l := b.lane
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open == b {
		l.dispatch()
	}
	if b.present == 0 {
		return nil, nil
	}
	var ops []*pb.RequestOp
	var logs attemptLogs
	var deadline time.Time
	bounded := true
	for _, m := range b.members {
		if m.same != nil {
			m.first = m.same.first
		} else if !m.gone || m.shared {
			m.first, ops = len(ops), append(ops, m.ops...)
		}
		if !m.gone {
			bounded, deadline = bounded && !m.deadline.IsZero(), evidence.Latest(deadline, m.deadline)
		}
		if !m.gone && m.attempts != nil {
			logs = append(logs, m.attempts)
		}
	}
	method, message := pb.KV_Txn_FullMethodName, any(&pb.TxnRequest{Success: ops})
	b.reply = &pb.TxnResponse{}
	if l.kind == identical {
		method, message = b.template.Plan.Method.Name, b.template.Message
		b.reply = newReplyFor(message)
	}
	request := b.template.Aside(method, message, b.reply)
	request.WaitingSince = b.opened
	if logs != nil {
		request.Attempts = logs
	}
	if l.kind.writes() {
		request.Gate = b
	}
	ctx := metadata.NewOutgoingContext(base, b.metadata)
	if l.withoutLogin {
		ctx = channel.WithoutLogin(ctx)
	}
	if bounded {
		request.Ctx, b.cancel = context.WithDeadline(ctx, deadline)
	} else {
		request.Ctx, b.cancel = context.WithCancel(ctx)
	}
	b.withdrawn = false
	return request, b.cancel
}

// Sending implements [unary.Gate].
func (b *batch) Sending() bool {
	b.lane.mu.Lock()
	defer b.lane.mu.Unlock()
	if !b.withdrawn {
		b.sent++
	}
	return !b.withdrawn
}

// Refused implements [unary.Gate].
func (b *batch) Refused() {
	b.lane.mu.Lock()
	defer b.lane.mu.Unlock()
	b.sent--
}

// await returns a result with an error if the caller has given up.
func (b *batch) await(ctx context.Context, m *member) (result unary.Result) {
	select {
	case <-b.done:
	case <-ctx.Done():
		result.Err = status.FromContextError(ctx.Err()).Err()
	}
	l := b.lane
	l.mu.Lock()
	defer l.mu.Unlock()
	if result.Err != nil {
		m.gone, result.Doubtful = true, b.sent > 0 || !l.kind.writes() && l.open != b
		b.withdrawn = b.withdrawn || b.sent == 0
	}
	b.present--
	if l.open != b {
		l.callers--
	}
	if b.present > 0 {
		return result
	}
	// Only the last caller frees the batch's place in flight. The others have had the time
	// to come back with their next calls by then, which makes the next batch fuller.
	if l.open == b {
		l.dispatch()
	}
	if b.cancel != nil {
		b.cancel()
	}
	l.finished()
	return result
}

// attemptLogs tells each caller that keeps a record.
type attemptLogs []unary.AttemptLog

func (logs attemptLogs) Add(endpoint string, hedge bool, err error) {
	for _, log := range logs {
		log.Add(endpoint, hedge, err)
	}
}
