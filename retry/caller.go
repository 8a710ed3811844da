// Package retry makes unary etcd calls ride through member failures without ever
// applying a write twice.
//
// Reads are retried, and hedged on another member when theirs falls silent. A write
// is sent again only on proof that it did not run, or where a repeat cannot apply twice.
// When its fate stays open, the caller is told so, and [OutcomeOf] reads that from the
// error. [Methods] and [Rules] are the tables that decide.
package retry

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/outrigger/outrigger/balancer"
)

// Config configures a [Caller]. Zero fields take their defaults.
type Config struct {
	// MaxAttempts bounds the attempts of one call, hedges aside. The default is 100.
	MaxAttempts uint
	// Backoff is the first wait between attempts. The default is 25 ms.
	Backoff time.Duration
	// Jitter is the fraction by which each wait varies either way. The default is 0.5.
	Jitter float64
	// GiveUpAfter is how long a call with no deadline waits for a usable member. The
	// default is 30 s; a negative value waits for ever.
	GiveUpAfter time.Duration
	// MonotonicReads keeps serializable reads from going back behind a revision that
	// the connection has seen.
	MonotonicReads bool
	// BatchReads sends single-key Gets that are waiting together as one read-only Txn.
	BatchReads bool
	// ReceiptPrefix, if set, makes key-value writes exactly-once, with receipts stored under it.
	ReceiptPrefix string
	// Observer, if set, receives each [Event]. It is called concurrently, and must not block.
	Observer func(Event)
	// Credentials, if set, supplies the auth token.
	Credentials Credentials
}

// Credentials is the source of a client's auth token.
type Credentials interface {
	// Token returns the present token, or "" if there is none.
	Token() string
	// Refresh replaces a token that etcd has refused, unless that has been done already.
	Refresh(ctx context.Context, refused string) error
}

// Caller runs the calls of one gRPC connection.
type Caller struct {
	cc                       *grpc.ClientConn
	pool                     *balancer.Pool
	cfg                      Config
	retryBudget, hedgeBudget budget
	headers                  atomic.Pointer[headers]
	// alarms holds stopped *alarm values.
	alarms sync.Pool
	// receipts is nil unless writes are exactly-once.
	receipts *receipts
	// batcher is nil unless reads are batched.
	batcher *batcher
}

// NewCaller returns a caller for cc, whose balancer is pool.
func NewCaller(cc *grpc.ClientConn, pool *balancer.Pool, cfg Config) *Caller {
	cfg.MaxAttempts = cmp.Or(cfg.MaxAttempts, 100)
	cfg.Backoff = cmp.Or(max(cfg.Backoff, 0), 25*time.Millisecond)
	cfg.Jitter = cmp.Or(min(max(cfg.Jitter, 0), 1), 0.5)
	cfg.GiveUpAfter = cmp.Or(cfg.GiveUpAfter, 30*time.Second)
	c := &Caller{cc: cc, pool: pool, cfg: cfg}
	c.retryBudget.fill(firstRetries, maxRetries)
	c.hedgeBudget.fill(maxHedgeBudget, maxHedgeBudget)
	if cfg.BatchReads {
		c.batcher = newBatcher()
	}
	if cfg.ReceiptPrefix != "" {
		c.receipts = newReceipts(c, cfg.ReceiptPrefix)
	}
	return c
}

// Pool returns the connection's balancer.
func (c *Caller) Pool() *balancer.Pool { return c.pool }

// Invoke runs one unary call, using invoker for each attempt.
func (c *Caller) Invoke(ctx context.Context, method string, req, reply any, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	call := &call{
		Caller: c, ctx: ctx, method: method, req: req, invoker: invoker, opts: opts,
		plan: planFor(method, req), recording: recordingFor(ctx),
	}
	c.retryBudget.earn(1)
	if call.plan.kind == Read {
		c.hedgeBudget.earn(hedgeCost(call.plan.class) / 20)
	}
	if c.cfg.Observer != nil {
		call.began = time.Now()
	}
	if c.cfg.MonotonicReads && call.plan.kind == Read && call.plan.need == balancer.LocalRead {
		return call.conclude(call.runMonotonic(reply))
	}
	if get, ok := typed(method, req).(*pb.RangeRequest); ok && c.batcher != nil {
		if resp, ok := reply.(*pb.RangeResponse); ok {
			return call.conclude(c.batcher.run(call, get, resp))
		}
	}
	return call.conclude(call.runSettled(reply))
}

// MonotonicReads returns [Config.MonotonicReads].
func (c *Caller) MonotonicReads() bool { return c.cfg.MonotonicReads }

type withoutLoginKey struct{}

// WithoutLogin returns a context whose calls are made on another's behalf: they carry the
// token in its metadata or none, never the client's own.
func WithoutLogin(ctx context.Context) context.Context {
	return context.WithValue(ctx, withoutLoginKey{}, true)
}

// Token returns the auth token to send now, or "".
func (c *Caller) Token(ctx context.Context) string {
	if c.cfg.Credentials == nil || ctx.Value(withoutLoginKey{}) != nil {
		return ""
	}
	return c.cfg.Credentials.Token()
}

// LogIn deals with an error whose action is [LogIn], after the given number of
// such errors in a row. It returns nil if the request is worth sending again.
func (c *Caller) LogIn(ctx context.Context, refused string, cause error, refusals int) error {
	// A new token can outrun a member that lags, or lose to a further auth change.
	const maxRefusals = 6
	md, _ := metadata.FromOutgoingContext(ctx)
	ownToken := len(md[rpctypes.TokenFieldNameGRPC])+len(md[rpctypes.TokenFieldNameSwagger]) > 0
	if ownToken || refusals > maxRefusals {
		return cause
	}
	if c.cfg.Credentials == nil || ctx.Value(withoutLoginKey{}) != nil {
		// A client certificate is checked afresh with each request.
		if is(cause, rpctypes.ErrGRPCAuthOldRevision) {
			return c.Backoff(ctx, refusals)
		}
		return cause
	}
	if refusals > 1 {
		if err := c.Backoff(ctx, refusals-1); err != nil {
			return err
		}
	}
	return c.cfg.Credentials.Refresh(ctx, refused)
}
