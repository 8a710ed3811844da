package retry

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const (
	// batchLanes is how many requests may be in flight before Gets wait for company.
	// After a batch of crowdedBatch Gets it is one: fewer, fuller batches then cost less.
	batchLanes   = 2
	crowdedBatch = 12
	// maxBatchWait bounds that wait, for distant or stuck members.
	maxBatchWait = 5 * time.Millisecond
	// maxBatchGets is etcd's default --max-txn-ops.
	maxBatchGets = 128
	maxBatchKey  = 1 << 10
	// maxBatchBytes bounds a batch's reply, going by the size of recent values. Large
	// values gain nothing from company.
	maxBatchBytes = 256 << 10
	minBatchGets  = 8
)

// batcher sends Gets that are waiting as one read-only Txn. A Get joins only a batch
// that has not left, so its answer is read after it began, and stays linearizable.
type batcher struct {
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

func newBatcher() *batcher {
	b := &batcher{serverLimit: maxBatchGets}
	b.consulted.Store(new([]any))
	return b
}

func (b *batcher) laneFree() bool { return b.inFlight == 0 || b.inFlight < batchLanes && !b.crowded }

func (b *batcher) limit() int {
	return min(b.serverLimit, maxBatchBytes/max(int(b.valueSize.Load()), 1))
}

func (b *batcher) run(c *call, req *pb.RangeRequest, resp *pb.RangeResponse) error {
	if !batchable(c, req) {
		return c.run(resp)
	}
	md, _ := metadata.FromOutgoingContext(c.ctx)
	withoutLogin := c.ctx.Value(withoutLoginKey{}) != nil
	personal := holdsAny(c.ctx, *b.consulted.Load())
	b.mu.Lock()
	joined, limit := b.open, b.limit()
	alone := b.laneFree() || limit < min(minBatchGets, b.serverLimit)
	if joined != nil {
		alone = joined.withoutLogin != withoutLogin || !maps.EqualFunc(md, joined.metadata, slices.Equal)
	}
	if alone || limit < 2 || personal {
		b.inFlight++
		b.mu.Unlock()
		defer b.landed()
		return b.alone(c, resp)
	}
	if joined == nil {
		joined = &batch{metadata: md, withoutLogin: withoutLogin, opened: time.Now(), leave: make(chan struct{}), done: make(chan struct{})}
		b.open = joined
	}
	place := len(joined.gets)
	// A caller that gives up may reuse its request while the batch is still to be sent.
	joined.gets = append(joined.gets, rangeOp(&pb.RangeRequest{Key: bytes.Clone(req.GetKey()), KeysOnly: req.GetKeysOnly(), CountOnly: req.GetCountOnly()}))
	joined.waiting.Add(1)
	if len(joined.gets) >= limit {
		b.dispatch()
	}
	b.mu.Unlock()

	if place == 0 {
		b.send(c, joined)
	}
	if err := b.await(c.ctx, joined); err != nil {
		return err
	}
	if joined.reply == nil || holdsAny(c.ctx, joined.consulted) {
		c.waitingSince = joined.opened
		return b.alone(c, resp)
	}
	h, answer := joined.reply.GetHeader(), joined.reply.GetResponses()[place].GetResponseRange()
	resp.Header = &pb.ResponseHeader{ClusterId: h.GetClusterId(), MemberId: h.GetMemberId(), Revision: h.GetRevision(), RaftTerm: h.GetRaftTerm()}
	resp.Kvs, resp.More, resp.Count = answer.GetKvs(), answer.GetMore(), answer.GetCount()
	return nil
}

// await frees the batch's lane only for its last caller. The others have had the time to
// come back with their next Gets by then, which makes the next batch fuller.
func (b *batcher) await(ctx context.Context, joined *batch) (err error) {
	select {
	case <-joined.done:
	case <-ctx.Done():
		err = status.FromContextError(ctx.Err()).Err()
	}
	if joined.waiting.Add(-1) == 0 {
		b.landed()
	}
	return err
}

// batchable is true of a linearizable Get of one key's present value, whose caller asks
// nothing of the gRPC call itself.
func batchable(c *call, r *pb.RangeRequest) bool {
	plain := len(r.GetKey()) > 0 && len(r.GetKey()) <= maxBatchKey && len(r.GetRangeEnd()) == 0 && !r.GetSerializable() &&
		r.GetRevision()|r.GetMinModRevision()|r.GetMaxModRevision()|r.GetMinCreateRevision()|r.GetMaxCreateRevision() == 0 &&
		r.GetSortOrder() == 0 && r.GetSortTarget() == 0
	return plain && c.recording == nil && !slices.ContainsFunc(c.opts, func(opt grpc.CallOption) bool {
		switch opt.(type) {
		case grpc.HeaderCallOption, grpc.TrailerCallOption, grpc.PeerCallOption, grpc.OnFinishCallOption, grpc.PerRPCCredsCallOption,
			grpc.AuthorityOverrideCallOption:
			return true
		}
		return false
	})
}

func (b *batcher) alone(c *call, resp *pb.RangeResponse) error {
	err := c.run(resp)
	b.measure(resp)
	return err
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

func (b *batcher) landed() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.inFlight--; b.open != nil && b.laneFree() {
		b.dispatch()
	}
}

func (b *batcher) send(c *call, own *batch) {
	timer := time.NewTimer(maxBatchWait)
	defer timer.Stop()
	select {
	case <-own.leave:
	case <-timer.C:
	case <-c.ctx.Done():
	}
	b.mu.Lock()
	if b.open == own {
		b.dispatch()
	}
	b.mu.Unlock()
	defer close(own.done)

	reply := &pb.TxnResponse{}
	shared := c.aside(pb.KV_Txn_FullMethodName, &pb.TxnRequest{Success: own.gets})
	anonymous := &anonymousContext{Context: context.Background()}
	ctx, cancel := own.context(anonymous, c.ctx)
	defer cancel()
	shared.ctx = ctx
	err := shared.run(reply)
	own.consulted = anonymous.consulted()
	b.consulted.Store(new(own.consulted))
	if is(err, rpctypes.ErrGRPCTooManyOps) {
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
		ctx = WithoutLogin(ctx)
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
