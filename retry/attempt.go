package retry

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
)

// result is how an attempt ended.
type result struct {
	err  error
	rule Rule
	// unsent attempts never left the client; abandoned ones were given up in flight.
	unsent, abandoned bool

	conn  *balancer.Conn
	sent  time.Time
	token string
	// term and the member's faults are as they stood when it was sent.
	term, faults uint64
}

// attempt is one try on one member. It runs on the caller's goroutine. Only if it
// is overdue does a second one start, to supervise it.
type attempt struct {
	balancer.Directed
	result

	timed  health.Call
	call   *call
	reply  any
	cancel context.CancelFunc
	// beside lists the connections of the attempts that this one hedges.
	beside []*balancer.Conn

	// supervised orders the supervisor's writes to the fields below before their reads.
	supervised sync.WaitGroup
	// overtaken is the hedge that answered first.
	overtaken *hedge
	// givenUp is why the supervisor stopped waiting.
	givenUp string
}

// try is in steps so that little of it is on the stack during the call. With a frame larger
// than clientv3's, each caller's stack would double once more, which a burst pays for.
func (c *call) try(ctx context.Context, conn *balancer.Conn, reply any, opts []grpc.CallOption, beside []*balancer.Conn) *result {
	a := c.newAttempt(ctx, conn, reply, beside)
	defer a.cancel()
	return a.conclude(ctx, opts, a.invoke(opts))
}

func (c *call) newAttempt(ctx context.Context, conn *balancer.Conn, reply any, beside []*balancer.Conn) *attempt {
	v := c.pool.View()
	m, _ := v.Member(conn)
	a := &c.first
	if a.call != nil {
		a = new(attempt)
	}
	a.call, a.reply, a.beside = c, reply, beside
	a.result = result{conn: conn, sent: time.Now(), term: v.Term, faults: m.Faults}
	if c.method != pb.Auth_Authenticate_FullMethodName {
		a.token = c.Token(ctx)
	}
	// With require-leader, a member that has none refuses a write instead of sitting on it.
	a.Context, a.cancel = context.WithCancel(c.Outgoing(ctx, a.token, c.plan.need == balancer.Write))
	a.Conn, a.Link = conn, conn.Link()
	return a
}

func (a *attempt) conclude(ctx context.Context, opts []grpc.CallOption, err error) *result {
	c := a.call
	if c.cfg.Observer != nil {
		c.Report(Event{Kind: AttemptEnded, Method: c.method, Endpoint: a.conn.Name(), Duration: time.Since(a.sent), Err: err})
	}
	c.recording.add(Attempt{Endpoint: a.conn.Name(), Hedge: len(a.beside) > 0, Err: err})
	switch {
	case err == nil:
	case a.overtaken != nil:
		return a.overtaken.handOver(a.reply, opts)
	default:
		a.fail(ctx, err)
	}
	return &a.result
}

func (a *attempt) invoke(opts []grpc.CallOption) error {
	c := a.call
	if a.Link == nil {
		return a.conn.ClosedError()
	}
	a.conn.Begin(&a.timed, a.Link, c.shape(), a.sent)
	var overdue *alarm
	if c.plan.need != balancer.Named {
		overdue = c.setAlarm(a)
	}
	a.conn.InFlight.Add(1)
	err := c.invoker(&a.Directed, c.method, c.req, a.reply, c.cc, opts...)
	a.conn.InFlight.Add(-1)
	if err == nil {
		err = a.accept()
	}
	code := status.Code(err)
	c.clearAlarm(overdue)
	a.cancel()
	a.supervised.Wait()
	a.timed.End(code != codes.Canceled && code != codes.DeadlineExceeded && code != codes.Unavailable)
	return err
}

// accept hands the reply's evidence to the monitor.
func (a *attempt) accept() error {
	header := headerOf(a.reply)
	plan := a.call.plan
	if a.timed.Replied(header, plan.provesQuorum) || plan.need == balancer.Named {
		return nil
	}
	if message, ok := a.reply.(proto.Message); ok {
		proto.Reset(message)
	}
	return status.Errorf(codes.Unavailable, "outrigger: %s answered for another cluster, %x", a.conn.Name(), header.GetClusterId())
}

// fail judges the attempt's error.
func (a *attempt) fail(ctx context.Context, err error) {
	a.err, a.rule = err, a.call.Judge(a.call.method, a.call.req, a.call.opts, err)
	switch {
	case !a.Sent():
		a.unsent, a.rule.Outcome = true, NotApplied
		return
	case a.givenUp != "" && status.Code(err) == codes.Canceled && ctx.Err() == nil:
		a.err, a.abandoned = status.Errorf(codes.Unavailable, "outrigger: no reply from %s: %s", a.conn.Name(), a.givenUp), true
		return
	}
	if deadline, bounded := ctx.Deadline(); ctx.Err() != nil || bounded && time.Until(deadline) < time.Millisecond {
		// A deadline shorter than the member's patience would otherwise hide its silence for good.
		if since := a.sent; a.call.plan.need != balancer.Named && len(a.beside) == 0 && !a.conn.ProvenSince(since.Add(-checkInterval)) {
			a.conn.Verify(since)
		}
	} else if a.rule.Action == FailOver {
		a.conn.Failed("a call failed: " + status.Convert(err).Message())
	}
}
