package retry

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

// attemptEnd is how an attempt ended.
type attemptEnd struct {
	err  error
	rule rpc.Rule
	// unsent attempts never left the client; abandoned ones were given up in flight.
	unsent, abandoned bool

	conn  *pool.Conn
	sent  time.Time
	token string
	// term and the member's faults are as they stood when it was sent.
	term, faults uint64
}

// attempt is one try on one member. It runs on the caller's goroutine. Only if it
// is overdue does a second one start, to supervise it.
type attempt struct {
	pool.Directed
	attemptEnd

	timed   evidence.Call
	request *request
	reply   any
	cancel  context.CancelFunc
	// beside lists the connections of the attempts that this one hedges.
	beside []*pool.Conn

	// supervised orders the supervisor's writes to the fields below before their reads.
	supervised sync.WaitGroup
	// overtaken is the hedge that answered first.
	overtaken *hedge
	// givenUp is why the supervisor stopped waiting.
	givenUp *giveUp
}

// try is in steps so that little of it is on the stack during the call. With a frame larger
// than clientv3's, each caller's stack would double once more, which a burst pays for.
func (r *request) try(ctx context.Context, conn *pool.Conn, reply any, opts []grpc.CallOption, beside []*pool.Conn) *attemptEnd {
	a := r.newAttempt(ctx, conn, reply, beside)
	defer a.cancel()
	return a.conclude(ctx, opts, a.invoke(opts))
}

func (r *request) newAttempt(ctx context.Context, conn *pool.Conn, reply any, beside []*pool.Conn) *attempt {
	v := r.Pool.View()
	m, _ := v.Member(conn)
	a := &r.first
	if a.request != nil {
		a = new(attempt)
	}
	a.request, a.reply, a.beside = r, reply, beside
	a.attemptEnd = attemptEnd{conn: conn, sent: time.Now(), term: v.Term, faults: m.Faults}
	if !r.Plan.Method.Has(rpc.Anonymous) {
		a.token = r.Token(ctx)
	}
	// With require-leader, a member that has none refuses a write instead of sitting on it.
	a.Context, a.cancel = context.WithCancel(r.Outgoing(ctx, a.token, r.Plan.Need == rpc.NeedWrite))
	a.Conn, a.Link = conn, conn.Link()
	return a
}

func (a *attempt) conclude(ctx context.Context, opts []grpc.CallOption, err error) *attemptEnd {
	r := a.request
	a.abandoned = a.givenUp != nil && a.Sent && status.Code(err) == codes.Canceled && ctx.Err() == nil
	if a.abandoned {
		err = a.givenUp.detail(a.conn)
	}
	if r.cfg.Observer != nil {
		r.report(Event{Kind: AttemptEnded, Method: r.Plan.Method.Name, Endpoint: a.conn.Name(), Duration: time.Since(a.sent), Err: err})
	}
	if r.Attempts != nil {
		r.Attempts.Add(a.conn.Name(), len(a.beside) > 0, err)
	}
	switch {
	case err == nil:
	case a.overtaken != nil:
		return a.overtaken.handOver(a.reply, opts)
	default:
		a.fail(ctx, err)
	}
	return &a.attemptEnd
}

func (a *attempt) invoke(opts []grpc.CallOption) error {
	r := a.request
	if a.Link == nil {
		return a.conn.ClosedError()
	}
	a.conn.Begin(&a.timed, a.Link, r.Plan.Shape, a.sent)
	var overdue *overdueTimer
	var stayedUnblocked func() bool
	if r.Plan.Need != rpc.NeedNamed {
		overdue = r.startTimer(a)
	} else if r.Plan.Repeatable() {
		// Such a call waits for no probe, so it can leave with a token from before a restore.
		stayedUnblocked = r.WhenBlocked(a.token, a.cancel)
	}
	a.conn.InFlight.Add(1)
	err := r.Invoker(&a.Directed, r.Plan.Method.Name, r.Message, a.reply, r.ClientConn, opts...)
	a.conn.InFlight.Add(-1)
	blocked := stayedUnblocked != nil && !stayedUnblocked()
	if blocked && status.Code(err) == codes.Canceled && r.Ctx.Err() == nil {
		err = rpctypes.ErrGRPCInvalidAuthToken
	}
	if err == nil {
		err = a.accept()
	}
	r.stopTimer(overdue)
	a.cancel()
	a.supervised.Wait()
	a.timed.End(rpc.Answered(err))
	return err
}

// accept hands the reply's evidence to the monitor.
func (a *attempt) accept() error {
	plan := &a.request.Plan
	if !a.timed.Replied(rpc.HeaderOf(a.reply), plan.ProvesQuorum) && plan.Need != rpc.NeedNamed {
		return a.conn.RejectForeign(a.reply)
	}
	if read, ok := a.request.Message.(*pb.RangeRequest); ok && plan.Typed {
		a.request.NoteReadable(a.request.Ctx, read.GetKey())
	}
	return nil
}

// fail judges the attempt's error.
func (a *attempt) fail(ctx context.Context, err error) {
	a.err, a.rule = err, a.request.Judge(&a.request.Plan, a.request.Message, a.request.Opts, err)
	switch {
	case !a.Sent:
		a.unsent, a.rule.Outcome = true, NotApplied
		return
	case a.abandoned:
		if !a.request.Plan.Repeatable() {
			a.err = a.givenUp.timeout
		}
		return
	}
	if deadline, bounded := ctx.Deadline(); ctx.Err() != nil || bounded && time.Until(deadline) < timing.DeadlineReached {
		// A deadline shorter than the member's patience would otherwise hide its silence for good.
		if since := a.sent; a.request.Plan.Need != rpc.NeedNamed && len(a.beside) == 0 && !a.conn.ProvenSince(since.Add(-timing.Recheck)) {
			a.conn.Verify(since)
		}
	} else if a.rule.Action == rpc.FailOver {
		a.conn.FailedWith(err)
	}
}
