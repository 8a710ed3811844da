package retry

import (
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/unary"
)

// caller runs the calls of one gRPC channel. It is the last [unary.Sender].
type caller struct {
	*channel.Channel
	cfg Config
	// layers is the first.
	layers                   unary.Sender
	retryBudget, hedgeBudget budget
	// timers holds stopped *overdueTimer values, and calls *call values that have ended.
	timers, calls sync.Pool
}

func newCaller(ch *channel.Channel, cfg Config) *caller {
	c := &caller{Channel: ch, cfg: cfg}
	c.calls.New = func() any { return new(call) }
	c.retryBudget.fill(firstRetries, maxRetries)
	c.hedgeBudget.fill(maxHedgeBudget, maxHedgeBudget)
	return c
}

// call is what a caller has asked for. The layers may make several requests of it, or share one.
type call struct {
	unary.Request
	recording *recording
	// began is set only if there is an observer.
	began time.Time
}

func (c *caller) begin(ctx context.Context, method string, req, reply any, invoker grpc.UnaryInvoker, opts []grpc.CallOption) *call {
	begun, _ := c.calls.Get().(*call)
	*begun = call{Ctx: ctx, Message: req, Reply: reply, Plan: rpc.PlanFor(method, req), Invoker: invoker, Opts: opts, recording: recordingFor(ctx)}
	if begun.recording != nil {
		begun.Attempts = begun.recording
	}
	c.retryBudget.earn(1)
	if begun.Plan.Kind == rpc.Read {
		c.hedgeBudget.earn(hedgeCost(begun.Plan.Class) / smallHedgeCost)
	}
	if c.cfg.Observer != nil {
		begun.began = time.Now()
	}
	return begun
}

func (c *caller) Send(r *unary.Request) unary.Result {
	switch {
	case r.Resendable:
		return c.run(r, rpc.Freely)
	case r.Plan.Resend != rpc.Never:
		return c.runResendable(r)
	}
	return c.run(r, rpc.Never)
}

// conclude records the call, and words a write's error so that it tells the outcome.
func (c *caller) conclude(call *call, result unary.Result) error {
	defer c.recycle(call)
	method, err, outcome := call.Plan.Method.Name, result.Err, result.Outcome()
	if call.recording != nil {
		call.recording.finish(Record{Method: method, Outcome: outcome, Cluster: c.Pool.View().Clone()})
	}
	if c.cfg.Observer != nil {
		c.report(Event{Kind: CallEnded, Method: method, Duration: time.Since(call.began), Err: err})
		if outcome == Unknown && !call.Plan.Repeatable() {
			c.report(Event{Kind: OutcomeUnknown, Method: method, Err: err})
		}
	}
	switch {
	case err == nil || errors.Is(err, pool.ErrClosed):
		return err
	case call.Ctx.Err() != nil && rpc.Is(err, call.Ctx.Err()):
		err = status.FromContextError(call.Ctx.Err()).Err() // old servers send this text as Unknown
	}
	if call.Plan.Repeatable() {
		return err
	}
	return rpc.Stamp(err, outcome)
}

func (c *caller) recycle(ended *call) {
	*ended = call{}
	c.calls.Put(ended)
}
