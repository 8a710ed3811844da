package timing

import "time"

// How much of a wait the client's own load explains.
const (
	// SmallCallCost is about what one small call in flight can add to the wait for any other.
	SmallCallCost = 100 * time.Microsecond
	// The same for a bulk call is measured. It is FirstBulkCost until then, and MaxBulkCost at most.
	FirstBulkCost = 50 * time.Millisecond
	MaxBulkCost   = 250 * time.Millisecond
	// A timer that is late by less than MinLag is noise. MaxLag bounds what one counts for,
	// since a long pause is over when it is noticed.
	MinLag = MinOverdue / 5
	MaxLag = time.Second
	// LoadHalfLife is how fast a lag, or the work left by a burst, ceases to count.
	LoadHalfLife = 500 * time.Millisecond
	// MaxFirstSample bounds a latency that nothing can be compared with. It may include an election.
	MaxFirstSample = Election
	// FrameWait is how long the rest of a large HTTP/2 frame may take at 128 kbit/s.
	FrameWait = time.Second
	// LargeFrameMemory is about how long an open stream is expected to bring another large frame.
	LargeFrameMemory = FrameWait
)

// How long writes may queue for the leader before other members take some.
const (
	// WriteQueue is for small ones, which mostly wait for the cluster, where that gains nothing.
	WriteQueue = 50 * time.Millisecond
	// LargeWriteQueue is for those that wait for the link.
	LargeWriteQueue = WriteQueue / 10
)
