package retry

import (
	"cmp"
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/unary"
)

// request is one request over all its attempts.
type request struct {
	*caller
	*unary.Request
	resend rpc.Resend

	// first is room for the first attempt, which saves an allocation.
	first attempt
	// tries counts the attempts that [Config.MaxAttempts] bounds, and failures the errors that were retried.
	tries    uint
	failures int
	refusals channel.Refusals
	// mayHaveRun is set once an attempt has ended in a way that a repeat could add to.
	mayHaveRun bool
	// avoid lists members to try last.
	avoid []*pool.Conn
}

func (c *caller) run(given *unary.Request, resend rpc.Resend) (result unary.Result) {
	r := new(request)
	r.caller, r.Request, r.resend, r.avoid = c, given, resend, given.Avoid
	for waitingSince := r.WaitingSince; ; {
		conn, err := r.choose(waitingSince)
		if err == nil && r.Gate != nil && !r.Gate.Sending() {
			err = unary.ErrWithdrawn
		}
		if err != nil {
			result.Err = err
			return result
		}
		end := r.try(r.Ctx, conn, r.Reply, r.Opts, nil)
		result.Conn, result.Err, result.Repeated = end.conn, end.err, r.failures > 0
		if end.err == nil {
			r.KeepTokenAlive(r.Ctx, end.conn, r.Invoker)
			return result
		}
		result.Doubtful = result.Doubtful || end.rule.Outcome == Unknown
		if r.Gate != nil && end.rule.Outcome == NotApplied {
			r.Gate.Refused()
		}
		result.Err = r.prepareRepeat(end)
		if result.Err != nil {
			return result
		}
		waitingSince = end.sent
	}
}

// dispensable reports whether nothing is lost by giving up an attempt for another.
func (r *request) dispensable() bool { return r.Plan.Repeatable() || r.resend == rpc.Freely }

func (r *request) choose(waitingSince time.Time) (*pool.Conn, error) {
	route := pool.Route{Need: r.Plan.Need, Shape: r.Plan.Shape, Avoid: r.avoid}
	if conn := r.Pool.Choose(route); conn != nil {
		return conn, nil
	}
	held := time.Now()
	conn, err := r.await(route, waitingSince)
	if rpc.RefusedOnArrival(err) {
		err = cmp.Or(rpc.CheckSendLimit(r.Message, r.Opts), err) // gRPC would not have let a member see it
	}
	if route.Need == rpc.NeedWrite {
		r.report(Event{Kind: WriteHeld, Method: r.Plan.Method.Name, Duration: time.Since(held), Err: err})
	}
	return conn, err
}

// await holds the call until a member is fit for it.
func (r *request) await(route pool.Route, since time.Time) (*pool.Conn, error) {
	route.FailFast = rpc.FailsFast(r.Opts)
	if !r.givesUp() {
		return r.Pool.Await(r.Ctx, route)
	}
	if since.IsZero() || r.Plan.Kind == rpc.Composite {
		since = time.Now()
	}
	ctx, cancel := context.WithDeadline(r.Ctx, since.Add(r.cfg.GiveUpAfter))
	defer cancel()
	conn, err := r.Pool.Await(ctx, route)
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		err = status.Errorf(codes.Unavailable, "outrigger: no usable etcd member for %v: %v", r.cfg.GiveUpAfter, r.Pool.View())
	}
	return conn, err
}

// givesUp reports whether [Config.GiveUpAfter] applies to the call.
func (r *request) givesUp() bool {
	_, bounded := r.Ctx.Deadline()
	return !bounded && r.cfg.GiveUpAfter >= 0
}

// ended reports whether the caller or the connection is gone. The server's copy of
// the deadline can expire a moment before the caller's; waiting that moment out
// gives the caller its context's own error.
func (r *request) ended(err error) bool {
	deadline, bounded := r.Ctx.Deadline()
	if bounded && time.Until(deadline) < timing.DeadlineSkew && (status.Code(err) == codes.DeadlineExceeded || rpc.Is(err, context.DeadlineExceeded)) {
		<-r.Ctx.Done()
	}
	return r.Ctx.Err() != nil || r.Pool.Context().Err() != nil
}

const (
	// maxLeaderless bounds the refusals for want of a leader that do not count as attempts.
	maxLeaderless = 100
	// electionTries is about how many outlast an election, for a named member, whose health nobody follows.
	electionTries = 8
)

// prepareRepeat returns nil once the next attempt may go, or else the call's error.
func (r *request) prepareRepeat(end *attemptEnd) error {
	if r.ended(end.err) || end.rule.Action == rpc.Return || r.Pool.RefusedByAll(r.Ctx, r.Plan.Need, end.err) {
		return end.err
	}
	// A write is refused for want of a leader only because the client has asked for that. It would otherwise wait.
	noLeader := rpc.Is(end.err, rpctypes.ErrGRPCNoLeader)
	leaderless := noLeader && r.Plan.Need == rpc.NeedWrite && !rpc.RequiresLeader(r.Ctx)
	if !leaderless || r.failures >= maxLeaderless {
		r.tries++
	}
	r.mayHaveRun = r.mayHaveRun || end.rule.Outcome == Unknown && !end.rule.Reenter
	unsafe := r.mayHaveRun && !r.Plan.Repeatable() && r.resend == rpc.Never
	last := unsafe || r.tries >= r.cfg.MaxAttempts
	switch {
	case end.rule.Action == rpc.LogIn:
		// Even after the last attempt, or the caller's next call would fail alike.
		elsewhere, err := r.LogIn(r.Ctx, &r.refusals, end.token, end.err)
		if elsewhere && !unsafe {
			r.tries-- // the second opinion is the client's own wish, and no login comes without it
			r.avoid = []*pool.Conn{end.conn}
			return nil
		}
		if last {
			return end.err
		}
		r.avoid = nil
		return err
	case last, noLeader && r.Plan.Need == rpc.NeedNamed && r.failures >= electionTries:
		return end.err
	case !end.unsent && !leaderless && !r.explained(end) && !r.retryBudget.spend(retryCost):
		return end.err
	}
	r.failures++
	if end.rule.Action == rpc.FailOver {
		r.avoid = []*pool.Conn{end.conn}
		return r.Backoff(r.Ctx, r.failures-1) // the first goes at once: it is to another member, or is held anyway
	}
	return r.Backoff(r.Ctx, r.failures)
}

// explained reports whether an election or a member's failure explains the error. Such
// retries are free: they end with their cause, and must not drain the budget.
func (r *request) explained(end *attemptEnd) bool {
	if end.rule.Action != rpc.FailOver {
		return false
	}
	if rpc.Is(end.err, rpctypes.ErrGRPCLeaderChanged) || end.abandoned {
		return true
	}
	// The error has set off a probe. Its result is the second opinion.
	patience := time.NewTimer(end.conn.Patience(rpc.SmallRead))
	defer patience.Stop()
	for {
		v := r.Pool.View()
		m, _ := v.Member(end.conn)
		if m.Faults != end.faults || v.Term != end.term || m.State != health.Healthy && m.State != health.Suspect {
			return true
		}
		if m.State == health.Healthy {
			return false
		}
		select {
		case <-v.Changed():
		case <-patience.C:
			return true
		case <-r.Ctx.Done():
			return true
		}
	}
}
