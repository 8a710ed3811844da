package health

import (
	"testing"
	"time"

	"github.com/outrigger/outrigger/internal/timing"
)

func TestARevisionIsAwaitedOnlyOfASilentMember(t *testing.T) {
	now := time.Now()
	c := newMachine(now)
	c.revision, c.members = 5, []*member{{Revision: 5, streams: 1, proven: now, carried: now.Add(-time.Minute)}}
	if fresh, silent := c.awaitedRevision(now), c.awaitedRevision(now.Add(timing.StreamProbe)); fresh != 0 || silent != 6 {
		t.Errorf("awaits revision %d at once, and %d after a silence", fresh, silent)
	}
}
