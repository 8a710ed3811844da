package tests

import (
	"flag"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outrigger/outrigger/tests/harm"
)

var fullSize = flag.Bool("full", false, "give the tests of a healthy cluster under load their full size")

const megabyte, megabit = 1_000_000, 1_000_000

// sized picks a figure of a test: the full one, or one that takes a few seconds.
func sized[T any](full, short T) T {
	if *fullSize {
		return full
	}
	return short
}

// Each of these looks like trouble and is none. They run one at a time, since most use all cores.
func TestHealthyClusterUnderLoadComesToNoHarm(t *testing.T) {
	three, one := harm.Servers{Members: 3}, harm.Servers{Members: 1}
	lists := func(callers, megabytes int, deadline time.Duration) harm.Work {
		return harm.Work{Listers: callers, Calls: 1, ValueSize: megabyte, ListKeys: megabytes, Deadline: sized(deadline, time.Minute)}
	}
	for _, tc := range []struct {
		name string
		harm.Setup
	}{
		{"large ranges on slow links", harm.Setup{Servers: three, Work: lists(sized(48, 12), sized(10, 5), 22*time.Second), Bandwidth: 100 * megabit, Queue: 4 * megabyte}},
		{"large ranges", harm.Setup{Servers: three, Work: lists(sized(96, 24), 10, 22*time.Second)}},
		{"large ranges through one endpoint", harm.Setup{Servers: one, Work: lists(sized(64, 8), sized(5, 3), time.Minute), Bandwidth: 100 * megabit, Queue: 8 * megabyte}},
		{"large puts on slow links", harm.Setup{Servers: three, Work: harm.Work{Writers: sized(96, 24), Readers: 1, Calls: 1, ValueSize: megabyte}, Bandwidth: 50 * megabit, Queue: 4 * megabyte}},
		{"one large event on a slow link", harm.Setup{Servers: three, Work: harm.Work{Backlog: true, ValueSize: sized(megabyte, megabyte/4)}, Bandwidth: megabit, Queue: megabyte}},
		{"a backlog on a slow link", harm.Setup{Servers: three, Work: harm.Work{Backlog: true, ValueSize: 1000, ListKeys: sized(1000, 250)}, Bandwidth: megabit, Queue: megabyte}},
		{"a first put from afar", harm.Setup{Servers: one, Work: harm.Work{Writers: 1, Calls: 1}, RoundTrip: 400 * time.Millisecond}},
		{"a follower whose peers are far", harm.Setup{
			Servers: three, OneFollower: true, PeerRoundTrip: 300 * time.Millisecond,
			Work: harm.Work{Readers: 2, Writers: 1, Calls: sized(20, 3), ValueSize: 5000, Deadline: sized(2*time.Second, time.Minute)},
		}},
		{"the client's network is down", harm.Setup{
			Servers: three, At: 300 * time.Millisecond, Outage: 4 * time.Second, RoundTrip: 10 * time.Millisecond,
			Work: harm.Work{Writers: 8, Readers: 1, Calls: 100, ValueSize: 1000, Deadline: 30 * time.Second},
		}},
		{"the client is paused", harm.Setup{
			Servers: three, At: 300 * time.Millisecond, Pause: sized(6*time.Second, 3500*time.Millisecond), RoundTrip: 10 * time.Millisecond,
			Work: harm.Work{Writers: 8, Readers: 8, Calls: 50, ValueSize: 1000},
		}},
		{"few streams", harm.Setup{
			Servers: harm.Servers{Members: 3, MaxStreams: 4}, RoundTrip: 50 * time.Millisecond,
			Work: harm.Work{Writers: 150, Readers: 150, Calls: 1, ValueSize: 1000, Backlog: true},
		}},
		{"a burst", harm.Setup{Servers: three, Work: harm.Work{Readers: sized(50_000, 4000), Writers: sized(50_000, 4000), Calls: 1, ValueSize: 256}}},
		{"many callers", harm.Setup{Servers: three, Work: harm.Work{Readers: 2000, Writers: 2000, Calls: sized(20, 2), ValueSize: 256}}},
		{"dead endpoints", harm.Setup{Servers: three, DeadEndpoints: 500, Work: harm.Work{Readers: 1, Calls: 10, ValueSize: 5000, Idle: sized(10*time.Second, time.Second)}}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			c := must(tc.Start(t.Context()))
			defer c.Close()
			if tc.CountHedges = true; tc.Deadline == 0 {
				tc.Deadline = 2 * time.Minute
			}
			stock, ours, err := harm.Compare(t.Context(), c, tc.Setup)
			require.NoError(t, err)
			t.Logf("\nclientv3  %+v\nOutrigger %+v", stock, ours)

			assert.LessOrEqual(t, ours.Failed, stock.Failed, "failed calls")
			const probes = 1000 // bytes from each member, to say who it is
			assert.LessOrEqual(t, ours.BytesSent, stock.BytesSent*11/10+int64(tc.Members)*probes, "bytes sent")
			calls := (tc.Readers + tc.Listers) * tc.Calls
			assert.LessOrEqual(t, ours.Hedges, 2+calls/10, "hedges")
			if tc.Outage == 0 {
				assert.LessOrEqual(t, ours.Dials, tc.Members, "dials")
			} else {
				assert.LessOrEqual(t, ours.Dials, 2*tc.Members, "dials")
			}
		})
	}
}
