// Package batch sends Gets that are waiting as one read-only Txn.
package batch

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/unary"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const (
	// maxInFlight is how many requests may be in flight before Gets wait for others.
	// After a batch of crowdedBatch Gets it is one: fewer, fuller batches then cost less.
	maxInFlight  = 2
	crowdedBatch = 12
	// maxBatchGets is etcd's default --max-txn-ops.
	maxBatchGets = 128
	maxBatchKey  = 1 << 10
	// maxBatchBytes bounds a batch's reply, going by the size of recent values. Large
	// values gain nothing from sharing.
	maxBatchBytes = 256 << 10
	minBatchGets  = 8
)

// batcher lets a Get join only a batch that has not left, so its answer is read after it began, and stays linearizable.
type batcher struct {
	next unary.Sender
	// valueSize is a running estimate that rises at once and falls slowly.
	valueSize atomic.Int64
	// consulted is what the last batch's context was asked for.
	consulted atomic.Pointer[[]any]

	// mu guards the fields below, and the open batch.
	mu       sync.Mutex
	inFlight int
	open     *batch
	// crowded is whether the last batch was large.
	crowded bool
	// serverLimit is lowered when the server refuses a batch for its length.
	serverLimit int
}

// batch is sent by the first of its callers, on that one's goroutine and deadline.
// If that fails in any way, each caller sends its own Get and gets its own error.
type batch struct {
	metadata     metadata.MD
	withoutLogin bool
	opened       time.Time
	gets         []*pb.RequestOp
	// leave is closed when the batch takes no more Gets, and done when reply is final.
	leave, done chan struct{}
	reply       *pb.TxnResponse
	consulted   []any
	// waiting counts the callers that have yet to take their answer or give up.
	waiting atomic.Int32
}

// Over returns the layer.
func Over(next unary.Sender) unary.Sender {
	b := &batcher{next: next, serverLimit: maxBatchGets}
	b.consulted.Store(new([]any))
	return b
}

func (b *batcher) hasRoom() bool { return b.inFlight == 0 || b.inFlight < maxInFlight && !b.crowded }

func (b *batcher) limit() int {
	return min(b.serverLimit, maxBatchBytes/max(int(b.valueSize.Load()), 1))
}

func (b *batcher) Send(r *unary.Request) unary.Result {
	req, isGet := r.Message.(*pb.RangeRequest)
	resp, typed := r.Reply.(*pb.RangeResponse)
	if !isGet || !typed || !batchable(r, req) {
		return b.next.Send(r)
	}
	return b.get(r, req, resp)
}

func (b *batcher) get(r *unary.Request, req *pb.RangeRequest, resp *pb.RangeResponse) unary.Result {
	md, _ := metadata.FromOutgoingContext(r.Ctx)
	withoutLogin := channel.IsWithoutLogin(r.Ctx)
	identified := holdsAny(r.Ctx, *b.consulted.Load())
	b.mu.Lock()
	joined, limit := b.open, b.limit()
	alone := b.hasRoom() || limit < min(minBatchGets, b.serverLimit)
	if joined != nil {
		alone = joined.withoutLogin != withoutLogin || !maps.EqualFunc(md, joined.metadata, slices.Equal)
	}
	if alone || limit < 2 || identified {
		b.inFlight++
		b.mu.Unlock()
		defer b.finished()
		return b.alone(r, resp)
	}
	if joined == nil {
		joined = &batch{metadata: md, withoutLogin: withoutLogin, opened: time.Now(), leave: make(chan struct{}), done: make(chan struct{})}
		b.open = joined
	}
	place := len(joined.gets)
	// A caller that gives up may reuse its request while the batch is still to be sent.
	joined.gets = append(joined.gets, rpc.RangeOp(&pb.RangeRequest{Key: bytes.Clone(req.GetKey()), KeysOnly: req.GetKeysOnly(), CountOnly: req.GetCountOnly()}))
	joined.waiting.Add(1)
	if len(joined.gets) >= limit {
		b.dispatch()
	}
	b.mu.Unlock()

	if place == 0 {
		b.send(r, joined)
	}
	if err := b.await(r.Ctx, joined); err != nil {
		return unary.Result{Err: err}
	}
	if joined.reply == nil || holdsAny(r.Ctx, joined.consulted) {
		own := *r
		own.WaitingSince = joined.opened
		return b.alone(&own, resp)
	}
	rpc.Unwrap(resp, joined.reply.GetResponses()[place], proto.CloneOf(joined.reply.GetHeader()))
	return unary.Result{}
}

// await frees the batch's place in flight only for its last caller. The others have had the time to
// come back with their next Gets by then, which makes the next batch fuller.
func (b *batcher) await(ctx context.Context, joined *batch) (err error) {
	select {
	case <-joined.done:
	case <-ctx.Done():
		err = status.FromContextError(ctx.Err()).Err()
	}
	if joined.waiting.Add(-1) == 0 {
		b.finished()
	}
	return err
}

// batchable is true of a linearizable Get of one key's present value, whose caller asks
// nothing of the gRPC call itself.
func batchable(r *unary.Request, get *pb.RangeRequest) bool {
	oneKey := len(get.GetKey()) > 0 && len(get.GetKey()) <= maxBatchKey && len(get.GetRangeEnd()) == 0
	present := get.GetSortOrder() == 0 && get.GetSortTarget() == 0 &&
		get.GetRevision()|get.GetMinModRevision()|get.GetMaxModRevision()|get.GetMinCreateRevision()|get.GetMaxCreateRevision() == 0
	linearizable := r.Plan.Method.Name == pb.KV_Range_FullMethodName && !get.GetSerializable()
	impersonal := r.Attempts == nil && !slices.ContainsFunc(r.Opts, personal)
	return oneKey && present && linearizable && impersonal
}

func personal(opt grpc.CallOption) bool {
	switch opt.(type) {
	case grpc.PerRPCCredsCallOption, grpc.AuthorityOverrideCallOption:
		return true
	}
	return rpc.ReportsBack(opt)
}

func (b *batcher) alone(r *unary.Request, resp *pb.RangeResponse) unary.Result {
	result := b.next.Send(r)
	b.measure(resp)
	return result
}

func (b *batcher) measure(resp *pb.RangeResponse) {
	var size int64
	for _, kv := range resp.GetKvs() {
		size += int64(len(kv.GetValue()))
	}
	if estimate := b.valueSize.Load(); size != estimate {
		b.valueSize.Store(max(size, estimate-estimate/64-1))
	}
}

// dispatch lets the open batch go. It runs under b.mu.
func (b *batcher) dispatch() {
	close(b.open.leave)
	b.open, b.crowded = nil, len(b.open.gets) >= crowdedBatch
	b.inFlight++
}

func (b *batcher) finished() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.inFlight--
	if b.open != nil && b.hasRoom() {
		b.dispatch()
	}
}

func (b *batcher) send(r *unary.Request, own *batch) {
	timer := time.NewTimer(timing.MaxBatchWait)
	defer timer.Stop()
	select {
	case <-own.leave:
	case <-timer.C:
	case <-r.Ctx.Done():
	}
	b.mu.Lock()
	if b.open == own {
		b.dispatch()
	}
	b.mu.Unlock()
	defer close(own.done)

	reply := &pb.TxnResponse{}
	shared := r.Aside(pb.KV_Txn_FullMethodName, &pb.TxnRequest{Success: own.gets}, reply)
	anonymous := &anonymousContext{Context: context.Background()}
	ctx, cancel := own.context(anonymous, r.Ctx)
	defer cancel()
	shared.Ctx = ctx
	err := b.next.Send(shared).Err
	own.consulted = anonymous.consulted()
	b.consulted.Store(new(own.consulted))
	if rpc.Is(err, rpctypes.ErrGRPCTooManyOps) {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.serverLimit = min(b.serverLimit, len(own.gets)/2)
	}
	if err == nil && len(reply.GetResponses()) == len(own.gets) {
		own.reply = reply
		for _, r := range reply.GetResponses() {
			b.measure(r.GetResponseRange())
		}
	}
}

// context adds to base what the batch's callers have in common, and ends with the sender's.
func (b *batch) context(base, sender context.Context) (context.Context, context.CancelFunc) {
	ctx := metadata.NewOutgoingContext(base, b.metadata)
	if b.withoutLogin {
		ctx = channel.WithoutLogin(ctx)
	}
	var cancel context.CancelFunc
	if deadline, ok := sender.Deadline(); ok {
		ctx, cancel = context.WithDeadline(ctx, deadline)
	} else {
		ctx, cancel = context.WithCancel(ctx)
	}
	stop := context.AfterFunc(sender, cancel)
	return ctx, func() { stop(); cancel() }
}
