package health

import (
	"slices"
	"time"

	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/timing"
)

// A stream's silence proves nothing, so its member is probed: not while it delivers, soon
// when the cluster has moved on without it, and less often the longer all stays quiet.

func (c *machine) sawRevision(now time.Time, revision int64) {
	if revision != c.revision {
		c.revision, c.advanced = revision, now
	}
}

// streamInterval is how long the member may go without a sign of life.
func (c *machine) streamInterval(m *member) time.Duration {
	if c.sharesProbes || m.Revision < c.revision && m.proven.Before(c.advanced) {
		return timing.StreamProbe
	}
	quiet := min(max(m.proven.Sub(evidence.Latest(m.delivered, m.carried)), 0), timing.QuietStream)
	return max(timing.StreamProbe, time.Duration(float64(timing.QuietStreamProbe)*quiet.Seconds()/timing.QuietStream.Seconds()))
}

func (c *machine) streamProbeDue(now time.Time, m *member) bool {
	if m.streams == 0 {
		return false
	}
	alive := evidence.Latest(m.proven, m.delivered)
	// The first step books the review from which a new revision is awaited.
	silent := c.reached(now, alive.Add(timing.StreamProbe)) && c.reached(now, alive.Add(c.streamInterval(m)))
	return silent || c.reached(now, m.proven.Add(timing.BusyStreamProbe))
}

// awaitedRevision is the revision that would bring a probe forward, or 0. None would for a
// member that was just heard from, and each write would pay for a review.
func (c *machine) awaitedRevision(now time.Time) int64 {
	waits := func(m *member) bool {
		silence := now.Sub(evidence.Latest(m.proven, m.delivered))
		return m.streams > 0 && silence >= timing.StreamProbe && c.streamInterval(m) > timing.StreamProbe
	}
	if slices.ContainsFunc(c.members, waits) {
		return c.revision + 1
	}
	return 0
}
