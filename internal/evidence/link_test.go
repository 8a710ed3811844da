package evidence

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestWritesAreBackloggedOnlyWhenAnotherLinkWouldHelp(t *testing.T) {
	for _, tc := range []struct {
		name               string
		calls, size, limit int64
		// took is how long such writes take. A lone small one takes a millisecond.
		took time.Duration
		want bool
	}{
		{"small writes that wait for the cluster", 64, 300, 0, 20 * time.Millisecond, false},
		{"small writes on a slow link", 64, 300, 0, 100 * time.Millisecond, true},
		{"a few small writes, however slow", 4, 300, 0, time.Second, false},
		{"one large write", 1, 64 << 10, 0, 20 * time.Millisecond, false},
		{"several large writes", 4, 64 << 10, 0, 20 * time.Millisecond, true},
		{"no free stream", 4, 300, 4, time.Millisecond, true},
	} {
		var l Link
		l.streamLimit.Store(tc.limit)
		l.observeWrite(300, time.Millisecond)
		l.observeWrite(tc.calls*tc.size, tc.took)
		l.calls.Store(tc.calls)
		l.outstanding.Store(tc.calls * tc.size)
		assert.Equal(t, tc.want, l.Backlogged(), tc.name)
	}
}
