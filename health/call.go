package health

import (
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// Class groups calls whose durations are comparable, and whose success proves the same.
type Class uint8

const (
	// SmallRead is a linearizable read of single keys.
	SmallRead Class = iota
	// LocalRead is a small read that needs no quorum.
	LocalRead
	// SmallWrite is a small request that goes through Raft.
	SmallWrite
	// BulkRead takes a time that says more about its size than about the member.
	BulkRead
	// BulkWrite is the same for a write.
	BulkWrite
	// Other calls may wait by design. They are no load, and their silence is no evidence.
	Other
	classes
)

// Bulk reports whether the class is [BulkRead] or [BulkWrite].
func (c Class) Bulk() bool { return c == BulkRead || c == BulkWrite }

// Small reports whether a call of the class should be answered about as soon as a probe.
func (c Class) Small() bool { return c <= SmallWrite }

func (c Class) writes() bool { return c == SmallWrite || c == BulkWrite }

// Shape is what a path could tell a call by, if it passes some and not others.
type Shape struct {
	Method string
	Class  Class
	// Size is about that of the request, in bytes.
	Size int
}

const (
	// callOverhead is about what a call takes on the wire beside its request.
	callOverhead = 64
	// minBulkWait is the least time after which a bulk call is stuck, and firstBulkWait the time
	// for a bulk read before any has been timed.
	minBulkWait, firstBulkWait = 125 * time.Millisecond, time.Second
)

// Call is a unary call in flight on one connection. Between [Endpoint.Begin] and
// [Call.End], one other goroutine may ask about it.
type Call struct {
	endpoint *Endpoint
	link     *Link
	shape    Shape
	left     mark
	// written, ahead and beside are the link's bytes written, its bytes in flight, and the
	// client's calls of this weight in flight, as they stood when it left.
	written, ahead, beside int64
	// typical is whether it is no smaller than the calls around it, and so cannot have passed them.
	typical bool
	// stuck is set once it has been reported so.
	stuck bool
	// backlog is kept from the first time that it is asked about. Its progress is the time from which silence counts.
	backlog backlog
}

// Begin fills in a call that is about to be sent over link.
func (e *Endpoint) Begin(c *Call, link *Link, shape Shape, now time.Time) {
	*c = Call{endpoint: e, link: link, shape: shape, left: link.mark(now), written: link.written.Load()}
	if shape.Class != Other {
		c.ahead, c.beside = link.outstanding.Add(c.size()), e.monitor.load.counter(shape.Class).Add(1)
		c.typical = 2*c.size()*link.calls.Add(1) >= c.ahead
	}
}

func (c *Call) size() int64 { return int64(c.shape.Size) + callOverhead }

// Replied reports the call's success. provesQuorum is true for writes and linearizable
// reads. It returns false if the reply is from another cluster and must be discarded.
func (c *Call) Replied(h *pb.ResponseHeader, provesQuorum bool) bool {
	e, l, class, now := c.endpoint, c.link, c.shape.Class, time.Now()
	took := now.Sub(c.left.at)
	e.latency[class].observe(took, e.Patience(class))
	l.answer(c.left.at, c.written+c.size())
	l.classes[class].sent.raise(l.epoch, c.left.at)
	l.classes[class].arrived.raise(l.epoch, now)
	if class.Bulk() {
		e.monitor.load.observeBulk(took, max(c.beside, e.monitor.load.bulk.Load()))
	}
	if class.writes() && c.typical {
		l.observeWrite(c.ahead, took)
	}
	if l.Retired() { // the endpoint may lead to another member by now
		return e.monitor.serves(h)
	}
	if !e.Heard(h, provesQuorum) {
		return false
	}
	if provesQuorum {
		e.prove(c.left.at, !class.writes())
	}
	return true
}

// End reports that the call is over, and whether the member answered it, be it with an error.
func (c *Call) End(answered bool) {
	e := c.endpoint
	if c.shape.Class != Other {
		c.link.outstanding.Add(-c.size())
		c.link.calls.Add(-1)
		e.monitor.load.counter(c.shape.Class).Add(-1)
	}
	if c.stuck {
		e.monitor.update(func(now time.Time) { e.monitor.machine.unstuck(now, e.member, c.shape, answered) })
	}
}

// excusedUntil is the time from which silence counts against the call, with the allowance. Its
// own reply may be a large message that is arriving, and calls of its class may be ahead of it.
func (c *Call) excusedUntil(now time.Time) time.Time {
	l, load, patience := c.link, &c.endpoint.monitor.load, c.endpoint.Patience(c.shape.Class)
	since := l.flow().awaitingSince(c.left, patience)
	if own := &l.classes[c.shape.Class]; !own.sent.since(l.epoch, c.left.at.Add(patience)) {
		since = latest(since, own.arrived.load(l.epoch))
	}
	c.backlog.update(load.queueing(), since)
	return c.backlog.progress.Add(c.backlog.queueing + load.lagging(now))
}

// OverdueAt returns when the call will have waited longer than the client's own doings
// explain. That moves as evidence comes in.
func (c *Call) OverdueAt(now time.Time) time.Time {
	patience := c.endpoint.Patience(c.shape.Class)
	if !c.shape.Class.Small() {
		patience = min(patience, streamInterval)
	}
	return c.excusedUntil(now).Add(patience)
}

// DeliveredBy returns when the request must have reached a member that is taking it in.
func (c *Call) DeliveredBy() time.Time { return c.left.at.Add(c.link.sendingTime(c.ahead)) }

// Overdue reports that [Call.OverdueAt] has passed. It puts the member in doubt, unless that
// has since answered the like. A call that may just be large only prompts a probe.
func (c *Call) Overdue() {
	e, sent, read := c.endpoint, c.left.at, c.shape.Class == SmallRead
	switch {
	case c.link.Retired() || !e.healthy.Load():
	case !c.shape.Class.Small():
		e.Verify(sent)
	case read && !e.readProven.since(e.monitor.epoch, sent) || !e.ProvenSince(sent):
		e.monitor.update(func(now time.Time) { e.monitor.machine.overdue(now, e.member, sent, read) })
	}
}

// Excused reports that the call is late but not overdue. Unless others of its class are being
// answered, that rests on bytes which it may or may not be behind, and a probe can tell.
func (c *Call) Excused(now time.Time) {
	e, l, class := c.endpoint, c.link, c.shape.Class
	late := now.Sub(c.left.at) >= e.Patience(class)+c.backlog.queueing
	if late && class.Small() && !l.Retired() && c.backlog.progress.After(c.left.at) && !l.classes[class].arrived.since(l.epoch, c.backlog.progress) {
		e.Verify(c.left.at)
	}
}

// StuckAt returns when the call will be so late that it alone may have been lost.
func (c *Call) StuckAt(now time.Time) time.Time {
	e, class := c.endpoint, c.shape.Class
	wait := 3 * e.Patience(class)
	if !class.Small() {
		slowest := e.latency[class].slowest()
		if wait = max(wait, minBulkWait, 2*slowest); slowest == 0 && class != BulkWrite {
			wait = max(wait, firstBulkWait)
		}
	}
	return c.excusedUntil(now).Add(wait)
}

// Stuck reports that [Call.StuckAt] has passed. It returns true once the member has proven
// quorum through a later request: the fault then lies with calls of this shape, and others
// of it go elsewhere. Until then it asks for that proof.
func (c *Call) Stuck() bool {
	e := c.endpoint
	if c.stuck || c.link.Retired() {
		return c.stuck
	}
	if later := c.left.at.Add(overdueFloor); !e.ProvenSince(later) {
		e.Verify(later)
		return false
	}
	c.stuck = true
	e.monitor.update(func(now time.Time) { e.monitor.machine.stuck(now, e.member, c.shape) })
	return true
}

// Wait is a wait for any message on a stream.
type Wait struct {
	link *Link
	left mark
}

// Wait begins a wait on the connection.
func (l *Link) Wait(now time.Time) Wait { return Wait{l, l.mark(now)} }

// Since returns the time from which silence counts against the stream.
func (w Wait) Since() time.Time { return w.link.flow().awaitingSince(w.left, overdueFloor) }
