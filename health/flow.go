package health

import "time"

const (
	// slowestLink is the rate, in bytes a second, down to which bytes that arrive ahead of
	// an answer excuse all of its delay.
	slowestLink = 16 << 10
	// frameWait is how long the rest of a large frame may take on such a link.
	frameWait = time.Second
	// fewBytes delay nothing on any link.
	fewBytes = 4 << 10
)

// mark is when a request left, and how much its connection had received by then.
type mark struct {
	at       time.Time
	received int64
}

// Arrival says how far the large messages on a connection have got.
type Arrival struct {
	// MidMessage is whether more of the latest frame's message is to come.
	MidMessage bool
	// Unfinished is whether a stream that has lately had a part of one is still open.
	Unfinished bool
}

// flow is what has passed over one connection. It tells how much of a request's wait
// the client's own traffic explains.
type flow struct {
	received int64
	// heard is when any byte last arrived, and large when a part of a large message did.
	heard, large time.Time
	Arrival
	// answered is when the youngest request that has an answer was sent.
	answered time.Time
	// sending is how long the requests that the member has yet to take in may need to reach it.
	sending time.Duration
	// owed is whether a call is in flight that etcd answers within its own time limit.
	owed bool
}

// overtaken reports whether the connection has carried a request there and back that left
// a good while after this one. Whatever holds this one up, it is then not the connection.
func (f flow) overtaken(m mark, margin time.Duration) bool {
	return !f.answered.Before(m.at.Add(margin))
}

// receivingUntil is how long large messages explain the wait for one that may be among them.
func (f flow) receivingUntil() time.Time {
	if f.MidMessage {
		return f.large.Add(frameWait)
	}
	return f.large
}

// waitingSince returns the time from which silence counts against a small request.
func (f flow) waitingSince(m mark, margin time.Duration) time.Time {
	switch {
	case f.overtaken(m, margin):
		return m.at
	case f.sending > 0:
		return latest(m.at, f.heard, f.receivingUntil()) // flow control answers an upload as it goes
	}
	behind := m.at.Add(time.Duration(float64(f.received-m.received) / slowestLink * float64(time.Second)))
	if behind.After(f.heard) {
		behind = f.heard
	}
	return latest(m.at, behind, f.receivingUntil())
}

// awaitingSince is the same for a request whose own answer may be large.
func (f flow) awaitingSince(m mark, margin time.Duration) time.Time {
	if f.Unfinished {
		return latest(f.waitingSince(m, margin), f.receivingUntil())
	}
	return f.waitingSince(m, margin)
}
