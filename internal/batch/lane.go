package batch

import (
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/unary"
)

const (
	// maxInFlight is how many requests of a lane may be in flight before calls wait for others.
	// After a batch of crowdedBatch calls it is one: fewer, fuller batches then cost less.
	maxInFlight  = 2
	crowdedBatch = 12
	// longReply is the size from which a reply costs far more than the request for it.
	longReply = 64 << 10
	// fewLanes is how many may be kept while idle, which spares a lone call an allocation.
	fewLanes = 16
)

// laneKey is what calls must have in common to share a request.
type laneKey struct {
	kind kind
	// headers is the outgoing metadata, and request the whole of an identical read.
	headers, request       string
	withoutLogin, failFast bool
	receiveLimit           int
}

// lane is the requests in flight for one key, and the batch that forms behind them. It
// is guarded by the batcher's lock.
type lane struct {
	*batcher
	laneKey
	// inFlight counts requests, and callers those that wait for the batches among them.
	inFlight, callers int
	open              *batch
	// last is how many callers the last batch had.
	last int
}

func keyFor(r *unary.Request, c *call, md metadata.MD) laneKey {
	key := laneKey{
		kind: c.kind, request: c.request,
		withoutLogin: channel.IsWithoutLogin(r.Ctx), failFast: rpc.FailsFast(r.Opts), receiveLimit: rpc.ReceiveLimit(r.Opts),
	}
	if len(md) > 0 {
		var text []byte
		for _, name := range slices.Sorted(maps.Keys(md)) {
			for _, value := range md[name] {
				text = protowire.AppendString(protowire.AppendString(text, name), value)
			}
		}
		key.headers = string(text)
	}
	return key
}

func (l *lane) hasRoom() bool {
	return l.inFlight == 0 || l.inFlight < maxInFlight && l.last < crowdedBatch
}

// join adds a call to the open batch, or to a new one. It returns nil if the call is to go alone.
func (l *lane) join(r *unary.Request, c *call, md metadata.MD) (*batch, *member) {
	limit := l.profiles[l.kind].limit()
	if c.ops > limit/2 || l.kind.writes() && l.open != nil && l.open.keys[string(c.key)] != nil {
		return nil, nil
	}
	if l.open != nil && (l.open.ops+c.ops > limit || l.open.bytes+r.Plan.Size > maxBatchBytes) {
		l.dispatch()
	}
	if l.open == nil && !l.start(r, md) {
		return nil, nil
	}
	b, m := l.open, &member{ctx: r.Ctx, attempts: r.Attempts}
	m.deadline, _ = r.Ctx.Deadline()
	if c.key != nil {
		m.same = b.keys[string(c.key)]
	}
	if m.same != nil {
		m.shared, m.same.shared = true, true
	} else {
		if l.kind != identical {
			m.ops = copyOps(r.Message)
		}
		b.ops, b.bytes = b.ops+c.ops, b.bytes+r.Plan.Size
		if c.key != nil {
			b.keys[string(c.key)] = m
		}
	}
	b.members, b.present = append(b.members, m), b.present+1
	// Where replies are long, two halves of a crowd keep both the client and the cluster at work.
	half := b.present >= l.callers && b.ops*l.profiles[l.kind].replySize >= longReply
	if b.ops >= limit || half {
		l.dispatch()
	}
	return b, m
}

func (l *lane) start(r *unary.Request, md metadata.MD) bool {
	b := &batch{lane: l, template: *r, metadata: md, opened: time.Now(), members: make([]*member, 0, l.last), keys: make(map[string]*member, l.last),
		leave: make(chan struct{}), done: make(chan struct{})}
	b.template.Opts = slices.Clone(r.Opts)
	if message, ok := r.Message.(proto.Message); ok && l.kind == identical {
		b.template.Message = proto.Clone(message)
	}
	wait := l.waitFor(l.kind)
	if !l.pool.Go(func() { b.run(wait) }) {
		return false
	}
	l.open = b
	return true
}

// dispatch lets the open batch go.
func (l *lane) dispatch() {
	close(l.open.leave)
	l.callers += l.open.present
	l.open, l.last = nil, len(l.open.members)
	l.inFlight++
}

// finished frees a place in flight.
func (l *lane) finished() {
	l.inFlight--
	if l.open != nil && l.hasRoom() {
		l.dispatch()
	}
	if l.inFlight > 0 {
		return
	}
	l.last = 0
	if l.headers != "" || l.request != "" || len(l.lanes) > fewLanes {
		delete(l.lanes, l.laneKey)
	}
}
