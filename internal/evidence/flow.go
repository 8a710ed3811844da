package evidence

import (
	"time"

	"github.com/outrigger/outrigger/internal/timing"
)

const (
	// slowestLink is the rate, in bytes a second, down to which bytes that arrive ahead of
	// an answer explain all of its delay.
	slowestLink = 16 << 10
	// FewBytes delay nothing on any link.
	FewBytes = 4 << 10
)

// Mark is when a request left, and how much its connection had carried by then.
type Mark struct {
	At       time.Time
	Received int64
	written  int64
}

// Arrival says how far the large messages on a connection have got.
type Arrival struct {
	// MidMessage is whether more of the latest frame's message is to come.
	MidMessage bool
	// Unfinished is whether a stream that has lately had a part of one is still open.
	Unfinished bool
}

// Flow is what has passed over one connection. It tells how much of a request's wait
// the client's own traffic explains.
type Flow struct {
	Received int64
	// Heard is when any byte last arrived, and Large when a part of a large message did.
	Heard, Large time.Time
	Arrival
	// Answered is when the youngest request that has an answer was sent.
	Answered time.Time
	// Sending is how long the requests that the member has yet to take in may need to reach it.
	Sending time.Duration
	// Owed is whether a call is in flight that etcd answers within its own time limit.
	Owed bool
}

// Overtaken reports whether the connection has carried a request there and back that left
// a good while after this one. Whatever holds this one up, it is then not the connection.
func (f Flow) Overtaken(m Mark, margin time.Duration) bool {
	return !f.Answered.Before(m.At.Add(margin))
}

// ReceivingUntil is how long large messages explain the wait for one that may be among them.
func (f Flow) ReceivingUntil() time.Time {
	if f.MidMessage {
		return f.Large.Add(timing.FrameWait)
	}
	return f.Large
}

// WaitingSince returns the time from which silence counts against a small request.
func (f Flow) WaitingSince(m Mark, margin time.Duration) time.Time {
	switch {
	case f.Overtaken(m, margin):
		return m.At
	case f.Sending > 0:
		return Latest(m.At, f.Heard, f.ReceivingUntil()) // flow control answers an upload as it goes
	}
	behind := m.At.Add(time.Duration(float64(f.Received-m.Received) / slowestLink * float64(time.Second)))
	if behind.After(f.Heard) {
		behind = f.Heard
	}
	return Latest(m.At, behind, f.ReceivingUntil())
}

// awaitingSince is the same for a request whose own answer may be large.
func (f Flow) awaitingSince(m Mark, margin time.Duration) time.Time {
	if f.Unfinished {
		return Latest(f.WaitingSince(m, margin), f.ReceivingUntil())
	}
	return f.WaitingSince(m, margin)
}

// Latest returns the latest of some times.
func Latest(first time.Time, others ...time.Time) time.Time {
	for _, t := range others {
		if t.After(first) {
			first = t
		}
	}
	return first
}
