package retry

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
)

// call is one unary call, over all its attempts.
type call struct {
	*Caller
	ctx       context.Context
	method    string
	req       any
	invoker   grpc.UnaryInvoker
	opts      []grpc.CallOption
	plan      plan
	recording *recording

	// first is room for the first attempt, which saves an allocation.
	first attempt
	// began is set only if there is an observer.
	began time.Time
	// waitingSince is set if the call has waited for a member before it runs.
	waitingSince time.Time
	// avoid lists members to try last, and answered is the one that gave the latest reply or error.
	avoid    []*balancer.Conn
	answered *balancer.Conn
	// doubtful is set once an attempt has ended with an unknown outcome.
	doubtful bool
	// applied is set if the write is known to have run although its reply is lost.
	applied bool
	// failures and refusals count errors that were retried, and auth refusals.
	failures, refusals int
}

func (c *call) run(reply any) error {
	avoid, waitingSince := c.avoid, c.waitingSince
	for tries := uint(1); ; tries++ {
		conn, err := c.choose(avoid, waitingSince)
		if err != nil {
			return err
		}
		r := c.try(c.ctx, conn, reply, c.opts, nil)
		if c.answered = r.conn; r.err == nil {
			return nil
		}
		c.doubtful = c.doubtful || r.rule.Outcome == Unknown
		if c.ended(r.err) || r.rule.Action == Return || c.doubtful && !c.plan.repeatable() && c.plan.resend == never || tries >= c.cfg.MaxAttempts {
			return r.err
		}
		if err := c.prepareRepeat(r); err != nil {
			return err
		}
		if r.rule.Action == FailOver {
			avoid = []*balancer.Conn{r.conn}
		}
		waitingSince = r.sent
	}
}

func (c *call) choose(avoid []*balancer.Conn, waitingSince time.Time) (*balancer.Conn, error) {
	route := balancer.Route{Need: c.plan.need, Shape: c.shape(), Avoid: avoid}
	if conn := c.pool.Choose(route); conn != nil {
		return conn, nil
	}
	held := time.Now()
	conn, err := c.await(route, waitingSince)
	if route.Need == balancer.Write {
		c.Report(Event{Kind: WriteHeld, Method: c.method, Duration: time.Since(held), Err: err})
	}
	return conn, err
}

func (c *call) shape() health.Shape {
	return health.Shape{Method: c.method, Class: c.plan.class, Size: c.plan.size}
}

// await holds the call until a member is fit for it.
func (c *call) await(route balancer.Route, since time.Time) (*balancer.Conn, error) {
	route.FailFast = balancer.FailsFast(c.opts)
	if !c.givesUp() {
		return c.pool.Await(c.ctx, route)
	}
	if since.IsZero() || c.plan.kind == Composite {
		since = time.Now()
	}
	ctx, cancel := context.WithDeadline(c.ctx, since.Add(c.cfg.GiveUpAfter))
	defer cancel()
	conn, err := c.pool.Await(ctx, route)
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		err = status.Errorf(codes.Unavailable, "outrigger: no usable etcd member for %v: %v", c.cfg.GiveUpAfter, c.pool.View())
	}
	return conn, err
}

// givesUp reports whether [Config.GiveUpAfter] applies to the call.
func (c *call) givesUp() bool {
	_, bounded := c.ctx.Deadline()
	return !bounded && c.cfg.GiveUpAfter >= 0
}

// ended reports whether the caller or the connection is gone. The server's copy of
// the deadline can expire a moment before the caller's; waiting that moment out
// gives the caller its context's own error.
func (c *call) ended(err error) bool {
	const skew = 100 * time.Millisecond
	deadline, bounded := c.ctx.Deadline()
	if bounded && time.Until(deadline) < skew && (status.Code(err) == codes.DeadlineExceeded || is(err, context.DeadlineExceeded)) {
		<-c.ctx.Done()
	}
	return c.ctx.Err() != nil || c.pool.Context().Err() != nil
}

// prepareRepeat returns nil once the next attempt may go, or else the call's error.
func (c *call) prepareRepeat(r *result) error {
	if r.rule.Action == LogIn {
		c.refusals++
		return c.LogIn(c.ctx, r.token, r.err, c.refusals)
	}
	if !r.unsent && !c.excused(r) && !c.retryBudget.spend(retryCost) {
		return r.err
	}
	// The first failover goes at once: it is to another member, or is held anyway.
	if c.failures++; r.rule.Action == FailOver {
		if c.failures == 1 {
			return nil
		}
		return c.Backoff(c.ctx, c.failures-1)
	}
	return c.Backoff(c.ctx, c.failures)
}

// excused reports whether an election or a member's failure explains the error. Such
// retries are free: they end with their cause, and must not drain the budget.
func (c *call) excused(r *result) bool {
	if r.rule.Action != FailOver {
		return false
	}
	if is(r.err, rpctypes.ErrGRPCLeaderChanged) || r.abandoned {
		return true
	}
	// The error has set off a probe. Its result is the second opinion.
	patience := time.NewTimer(r.conn.Patience(health.SmallRead))
	defer patience.Stop()
	for {
		v := c.pool.View()
		m, _ := v.Member(r.conn)
		if m.Faults != r.faults || v.Term != r.term || m.State != health.Healthy && m.State != health.Suspect {
			return true
		}
		if m.State == health.Healthy {
			return false
		}
		select {
		case <-v.Changed():
		case <-patience.C:
			return true
		case <-c.ctx.Done():
			return true
		}
	}
}

// conclude records the call, and words a write's error so that it tells the outcome.
func (c *call) conclude(err error) error {
	outcome := NotApplied
	switch {
	case err == nil || c.applied:
		outcome = Applied
	case c.doubtful:
		outcome = Unknown
	}
	if c.recording != nil {
		c.recording.finish(Record{Method: c.method, Outcome: outcome, Cluster: c.pool.View().Clone()})
	}
	if c.cfg.Observer != nil {
		c.Report(Event{Kind: CallEnded, Method: c.method, Duration: time.Since(c.began), Err: err})
		if outcome == Unknown && !c.plan.repeatable() {
			c.Report(Event{Kind: OutcomeUnknown, Method: c.method, Err: err})
		}
	}
	switch {
	case err == nil:
		return nil
	case c.ctx.Err() != nil && is(err, c.ctx.Err()):
		err = status.FromContextError(c.ctx.Err()).Err() // old servers send this text as Unknown
	case errors.Is(err, grpc.ErrClientConnClosing): //nolint:staticcheck // callers compare with it
		return err
	}
	if c.plan.repeatable() {
		return err
	}
	return Stamp(err, outcome)
}
