// Package unary is the interface between package retry and the layers above it, which batch,
// add receipts, or keep reads monotonic. Each layer is a [Sender] that uses the next.
package unary

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
)

// Sender sees a request through to its end, over as many attempts as that takes.
type Sender interface {
	// Send fills in the request's reply, leaves the rest of it as it is, and does not keep it.
	Send(*Request) Result
}

// Request is one gRPC request with its place for the reply.
type Request struct {
	Ctx            context.Context
	Message, Reply any
	Plan           rpc.Plan
	Invoker        grpc.UnaryInvoker
	Opts           []grpc.CallOption
	// Attempts, if set, is told of each.
	Attempts AttemptLog

	// Resendable is a layer's promise that the write can be sent again freely. The layer then makes
	// sense of the reply to a repeat itself.
	Resendable bool
	// Gate is set on a write that callers share.
	Gate Gate
	// Avoid lists members to try last.
	Avoid []*pool.Conn
	// WaitingSince is set if the caller has waited for a member already.
	WaitingSince time.Time
}

// Gate knows at any moment whether a write may have left, so that a caller who gives up can be told.
type Gate interface {
	// Sending precedes each attempt. If it returns false, the request ends with [ErrWithdrawn].
	Sending() bool
	// Refused follows an attempt that is proven not to have been applied.
	Refused()
}

// ErrWithdrawn ends a request that holds the write of a caller who has given up.
var ErrWithdrawn = errors.New("outrigger: withdrawn")

// AttemptLog collects the attempts of a call. Hedges add to it concurrently.
type AttemptLog interface {
	Add(endpoint string, hedge bool, err error)
}

// Aside returns a request made on behalf of r, whose outcome and attempts are its own.
func (r *Request) Aside(method string, message, reply any) *Request {
	return &Request{Ctx: r.Ctx, Message: message, Reply: reply, Plan: rpc.PlanFor(method, message), Invoker: r.Invoker, Opts: r.Opts}
}

// As returns a request that takes the place of r.
func (r *Request) As(method string, message, reply any) *Request {
	other := r.Aside(method, message, reply)
	other.Attempts, other.Gate, other.WaitingSince = r.Attempts, r.Gate, r.WaitingSince
	return other
}

// Result is how a request ended.
type Result struct {
	Err error
	// Conn is the member that gave the reply or the last error, if any did.
	Conn *pool.Conn
	// Doubtful is set if an attempt ended with an unknown outcome, and Repeated if one failed and was followed by another.
	Doubtful, Repeated bool
	// Applied is set if the write is known to have run although there is an error.
	Applied bool
}

// ReplyUnavailable is the result of a write that is known to have been applied.
func ReplyUnavailable(cause error) Result {
	return Result{Err: rpc.ReplyUnavailable(cause), Applied: true}
}

// Outcome covers all attempts.
func (r Result) Outcome() rpc.Outcome {
	switch {
	case r.Err == nil || r.Applied:
		return rpc.Applied
	case r.Doubtful:
		return rpc.Unknown
	}
	return rpc.NotApplied
}
