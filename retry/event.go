package retry

import "time"

// EventKind says what an [Event] reports.
type EventKind uint8

const (
	// CallEnded is the end of a unary call, after all its attempts.
	CallEnded EventKind = iota
	// AttemptEnded is the end of one try on one member, hedges included.
	AttemptEnded
	// Hedged is the start of a second attempt beside an overdue one.
	Hedged
	// WriteHeld is the end of a write's wait in the client.
	WriteHeld
	// OutcomeUnknown is the end of a write that may or may not have been applied.
	OutcomeUnknown
	// StreamMoved is a stream's leaving its member for another.
	StreamMoved
)

// Event is something that the client did. It holds no key or value.
type Event struct {
	Kind EventKind
	// Method is the full gRPC method name.
	Method string
	// Endpoint is the member tried, hedged to or left. It is empty for the other kinds.
	Endpoint string
	// Duration is that of the call, the attempt or the wait.
	Duration time.Duration
	// Err is what ended the call, the attempt or the wait, or why the stream moved.
	Err error
}

func (c *caller) report(e Event) {
	if c.cfg.Observer != nil {
		c.cfg.Observer(e)
	}
}
