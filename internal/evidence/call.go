package evidence

import (
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

const (
	// callOverhead is about what a call takes on the wire beside its request.
	callOverhead = 64
)

// Call is a unary call in flight on one connection. Between [Endpoint.Begin] and
// [Call.End], one other goroutine may ask about it.
type Call struct {
	endpoint *Endpoint
	link     *Link
	shape    rpc.Shape
	left     Mark
	// ahead and beside are the link's bytes in flight, and the client's calls of this weight
	// in flight, as they stood when it left.
	ahead, beside int64
	// typical is whether it is no smaller than the calls around it, and so cannot have passed them.
	typical bool
	// stuck is set once it has been reported so.
	stuck bool
	// backlog is kept from the first time that it is asked about. Its progress is the time from which silence counts.
	backlog Backlog
}

// Begin fills in a call that is about to be sent over link.
func (e *Endpoint) Begin(c *Call, link *Link, shape rpc.Shape, now time.Time) {
	*c = Call{endpoint: e, link: link, shape: shape, left: link.Mark(now)}
	if shape.Class != rpc.Other {
		c.ahead, c.beside = link.outstanding.Add(c.size()), e.cluster.Load.counter(shape.Class).Add(1)
		c.typical = 2*c.size()*link.calls.Add(1) >= c.ahead
	}
}

func (c *Call) size() int64 { return int64(c.shape.Size) + callOverhead }

// Replied reports the call's success. provesQuorum is true for writes and linearizable
// reads. It returns false if the reply is from another cluster and must be discarded.
func (c *Call) Replied(h *pb.ResponseHeader, provesQuorum bool) bool {
	e, l, class, now := c.endpoint, c.link, c.shape.Class, time.Now()
	took := now.Sub(c.left.At)
	e.latency[class].Observe(took, e.Patience(class))
	l.Answered(c.left, c.size())
	l.classes[class].sent.raise(l.epoch, c.left.At)
	l.classes[class].arrived.raise(l.epoch, now)
	if class.Bulk() {
		e.cluster.Load.observeBulk(took, max(c.beside, e.cluster.Load.bulk.Load()))
	}
	if class.Writes() && c.typical {
		l.observeWrite(c.ahead, took)
	}
	if l.Retired() { // the endpoint may lead to another member by now
		return e.cluster.accept(h)
	}
	if !e.Heard(h, provesQuorum) {
		return false
	}
	if provesQuorum {
		e.prove(c.left.At, !class.Writes())
	}
	return true
}

// End reports that the call is over, and whether the member answered it, be it with an error.
func (c *Call) End(answered bool) {
	e := c.endpoint
	if c.shape.Class != rpc.Other {
		c.link.outstanding.Add(-c.size())
		c.link.calls.Add(-1)
		e.cluster.Load.counter(c.shape.Class).Add(-1)
	}
	if c.stuck {
		e.StuckCallEnded(c.shape, answered)
	}
}

// silentSince is the time from which silence counts against the call, with the allowance. Its
// own reply may be a large message that is arriving, and calls of its class may be ahead of it.
func (c *Call) silentSince(now time.Time) time.Time {
	l, load, patience := c.link, &c.endpoint.cluster.Load, c.endpoint.Patience(c.shape.Class)
	since := l.Flow().awaitingSince(c.left, patience)
	if own := &l.classes[c.shape.Class]; !own.sent.since(l.epoch, c.left.At.Add(patience)) {
		since = Latest(since, own.arrived.load(l.epoch))
	}
	c.backlog.Update(load.Queueing(), since)
	return c.backlog.progress.Add(c.backlog.Queueing + load.Lagging(now))
}

// OverdueAt returns when the call will have waited longer than the client's own doings
// explain. That moves as evidence comes in.
func (c *Call) OverdueAt(now time.Time) time.Time {
	patience := c.endpoint.Patience(c.shape.Class)
	if !c.shape.Class.Small() {
		patience = min(patience, timing.StreamProbe)
	}
	return c.silentSince(now).Add(patience)
}

// DeliveredBy returns when the request must have reached a member that is taking it in.
func (c *Call) DeliveredBy() time.Time { return c.left.At.Add(c.link.sendingTime(c.ahead)) }

// Overdue reports that [Call.OverdueAt] has passed. It puts the member in doubt, unless that
// has since answered the like. A call that may just be large only prompts a probe.
func (c *Call) Overdue() {
	e, sent, read := c.endpoint, c.left.At, c.shape.Class == rpc.SmallRead
	switch {
	case c.link.Retired() || !e.healthy.Load():
	case !c.shape.Class.Small():
		e.Verify(sent)
	case read && !e.readProven.since(e.cluster.epoch, sent) || !e.ProvenSince(sent):
		e.CallOverdue(sent, read)
	}
}

// Delayed reports that the call is late but not overdue. Unless others of its class are being
// answered, that rests on bytes which it may or may not be behind, and a probe can tell.
func (c *Call) Delayed(now time.Time) {
	e, l, class := c.endpoint, c.link, c.shape.Class
	late := class.Small() && now.Sub(c.left.At) >= e.Patience(class)+c.backlog.Queueing
	behindBytes := c.backlog.progress.After(c.left.At) && !l.classes[class].arrived.since(l.epoch, c.backlog.progress)
	if late && behindBytes && !l.Retired() {
		e.Verify(c.left.At)
	}
}

// StuckAt returns when the call will be so late that it alone may have been lost.
func (c *Call) StuckAt(now time.Time) time.Time {
	e, class := c.endpoint, c.shape.Class
	wait := 3 * e.Patience(class)
	if !class.Small() {
		slowest := e.latency[class].slowest()
		wait = max(wait, timing.MinBulkWait, 2*slowest)
		if slowest == 0 && class != rpc.BulkWrite {
			wait = max(wait, timing.FirstBulkWait)
		}
	}
	return c.silentSince(now).Add(wait)
}

// Stuck reports that [Call.StuckAt] has passed. It returns true once the member has proven
// quorum through a later request: the fault then lies with calls of this shape, and others
// of it go elsewhere. Until then it asks for that proof.
func (c *Call) Stuck() bool {
	e := c.endpoint
	if c.stuck || c.link.Retired() {
		return c.stuck
	}
	if later := c.left.At.Add(timing.MinOverdue); !e.ProvenSince(later) {
		e.Verify(later)
		return false
	}
	c.stuck = true
	e.CallStuck(c.shape)
	return true
}

// Wait is a wait for any message on a stream.
type Wait struct {
	link *Link
	left Mark
}

// Wait begins a wait on the connection.
func (l *Link) Wait(now time.Time) Wait { return Wait{l, l.Mark(now)} }

// Since returns the time from which silence counts against the stream.
func (w Wait) Since() time.Time { return w.link.Flow().awaitingSince(w.left, timing.MinOverdue) }
