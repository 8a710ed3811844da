package batch

import (
	"context"
	"errors"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/unary"
)

// Config says what may be batched.
type Config struct{ Reads, Writes bool }

type batcher struct {
	Config
	next unary.Sender
	pool *pool.Pool
	// consulted is what the last batch's context was asked for.
	consulted atomic.Pointer[[]any]
	// rehearsed is what the context of the read before the first batch of writes was asked for, or nil.
	rehearsed atomic.Pointer[[]any]
	sizes     sizes
	// tickets holds *ticket values that are free.
	tickets sync.Pool

	// mu guards the fields below, and those of each lane and batch that say so.
	mu       sync.Mutex
	lanes    map[laneKey]*lane
	profiles [kinds]profile
	// quickest is the least that a read has taken since quickestSince, or 0.
	quickest      time.Duration
	quickestSince time.Time
}

// Over returns the layer.
func Over(next unary.Sender, p *pool.Pool, cfg Config) unary.Sender {
	b := &batcher{Config: cfg, next: next, pool: p, lanes: map[laneKey]*lane{}}
	b.consulted.Store(new([]any))
	b.tickets.New = func() any { return new(ticket) }
	b.sizes.seed = maphash.MakeSeed()
	for k := range b.profiles {
		b.profiles[k].serverLimit = maxBatchOps
	}
	return b
}

// Send keeps its frame small, since a call that goes alone has it on its stack.
func (b *batcher) Send(r *unary.Request) unary.Result {
	t := b.admit(r)
	switch {
	case t == nil:
		return b.next.Send(r)
	case t.batch != nil:
		return b.share(r, t)
	}
	defer b.release(r, t)
	t.result = b.next.Send(r)
	return t.result
}

// ticket is a call's place: in a batch, or else in flight on its own.
type ticket struct {
	call
	lane   *lane
	batch  *batch
	member *member
	sent   time.Time
	result unary.Result
}

// admit returns nil for a call that has nothing to do with batches.
func (b *batcher) admit(r *unary.Request) *ticket {
	c, ok := b.classify(r)
	if !ok || holdsAny(r.Ctx, *b.consulted.Load()) {
		return nil
	}
	if keys := b.rehearsed.Load(); keys != nil && c.kind.writes() && holdsAny(r.Ctx, *keys) {
		return nil
	}
	md, _ := metadata.FromOutgoingContext(r.Ctx)
	t, _ := b.tickets.Get().(*ticket)
	*t = ticket{call: c, sent: time.Now()}
	key := keyFor(r, &c, md)
	b.mu.Lock()
	defer b.mu.Unlock()
	l := b.lanes[key]
	if l == nil {
		l = &lane{batcher: b, laneKey: key}
		b.lanes[key] = l
	}
	if b.quickest == 0 {
		b.seedQuickest(t.sent)
	}
	if (l.open != nil || !l.hasRoom()) && b.profiles[c.kind].worthwhile(t.sent) {
		t.batch, t.member = l.join(r, &t.call, md)
		if t.batch == nil {
			return nil // it must not keep the open batch waiting
		}
		return t
	}
	t.lane = l
	l.inFlight++
	return t
}

func (b *batcher) release(r *unary.Request, t *ticket) {
	defer b.recycle(t)
	took, size := time.Since(t.sent), 0
	if t.result.Err == nil {
		size = b.sizes.note(&t.call, r.Reply)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if t.result.Err == nil {
		b.observe(t.kind, t.sent, took, size)
	}
	t.lane.finished()
}

func (b *batcher) recycle(t *ticket) {
	*t = ticket{}
	b.tickets.Put(t)
}

// share gives a caller its part of a batch's result.
func (b *batcher) share(r *unary.Request, t *ticket) unary.Result {
	defer b.recycle(t)
	shared := t.batch
	if result := shared.await(r.Ctx, t.member); result.Err != nil {
		return result
	}
	result := shared.result
	switch {
	case t.kind.writes() && result.Err != nil && result.Outcome() != rpc.NotApplied:
		if deadline := t.member.deadline; !deadline.IsZero() && !time.Now().Before(deadline) {
			<-r.Ctx.Done() // the batch had the same deadline, and the caller is to get its context's own error
		}
		return result // it may have run, so it is neither sent again nor split
	case result.Err == nil && (t.kind.writes() || !holdsAny(r.Ctx, shared.consulted)):
		shared.fill(r, t.member, t.ops)
		b.sizes.note(&t.call, r.Reply)
		return result
	}
	own := *r
	own.WaitingSince = shared.opened
	result = b.next.Send(&own)
	if shared.result.Err != nil && shared.result.Err != errPersonal {
		b.triedAlone(shared, result.Err)
	}
	return result
}

// learn follows a batch's request, before its callers see the result.
func (b *batcher) learn(shared *batch, request *unary.Request, took time.Duration) {
	b.consulted.Store(new(shared.consulted))
	kind := shared.lane.kind
	txn, _ := request.Message.(*pb.TxnRequest)
	reply, _ := shared.reply.(*pb.TxnResponse)
	if shared.result.Err == nil && kind != identical && len(reply.GetResponses()) != len(txn.GetSuccess()) {
		shared.result = unary.ReplyUnavailable(errors.New("the server has not answered each operation"))
	}
	var size int
	for _, op := range reply.GetResponses() {
		size = max(size, sizeOf(op.GetResponseRange()))
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	switch p, err := &b.profiles[kind], shared.result.Err; {
	case err == nil:
		p.pause = 0
		b.observe(kind, time.Now().Add(-took), took, size)
	case rpc.Is(err, rpctypes.ErrGRPCTooManyOps) && kind != identical:
		p.serverLimit = min(p.serverLimit, len(txn.GetSuccess())/2)
	case request.Ctx.Err() != context.DeadlineExceeded:
		shared.retrying = shared.present
	}
}

// triedAlone pauses a kind of batch if all the calls of one that failed have succeeded alone.
// It is then batches that the server, or a proxy, refuses.
func (b *batcher) triedAlone(failed *batch, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	failed.retrying, failed.ownFailure = failed.retrying-1, failed.ownFailure || err != nil
	if p := &b.profiles[failed.lane.kind]; failed.retrying == 0 && !failed.ownFailure && !time.Now().Before(p.pausedUntil) {
		p.pause = backoff.Next(p.pause, timing.FirstBatchPause, timing.MaxBatchPause)
		p.pausedUntil = time.Now().Add(p.pause)
	}
}
