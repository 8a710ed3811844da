package harm

import (
	"cmp"
	"context"
	"time"
)

const megabyte, megabit = 1_000_000, 1_000_000

// A Scenario is a set-up that looks like trouble and is none.
type Scenario struct {
	Name string
	Setup
}

func sized[T any](full bool, large, small T) T {
	if full {
		return large
	}
	return small
}

// Scenarios returns them all, at the benchmark's full size or at one that takes a few seconds.
func Scenarios(full bool) []Scenario {
	three, one := Servers{Members: 3}, Servers{Members: 1}
	lists := func(callers, megabytes int, deadline time.Duration) Work {
		return Work{Listers: callers, Calls: 1, ValueSize: megabyte, ListKeys: megabytes, Deadline: sized(full, deadline, time.Minute)}
	}
	return []Scenario{
		{"Large ranges, 100 Mbit/s per member", Setup{Servers: three, Work: lists(sized(full, 48, 12), sized(full, 10, 5), 22*time.Second), Bandwidth: 100 * megabit, Queue: 4 * megabyte}},
		{"Large ranges, no limit", Setup{Servers: three, Work: lists(sized(full, 96, 24), 10, 22*time.Second)}},
		{"Large ranges, one endpoint at 100 Mbit/s", Setup{Servers: one, Work: lists(sized(full, 64, 8), sized(full, 5, 3), time.Minute), Bandwidth: 100 * megabit, Queue: 8 * megabyte}},
		{"Large Puts, 50 Mbit/s per member", Setup{Servers: three, Work: Work{Writers: sized(full, 96, 24), Readers: 1, Calls: 1, ValueSize: megabyte}, Bandwidth: 50 * megabit, Queue: 4 * megabyte}},
		{"One large event at 1 Mbit/s", Setup{Servers: three, Work: Work{Backlog: true, ValueSize: sized(full, megabyte, megabyte/4)}, Bandwidth: megabit, Queue: megabyte}},
		{"A backlog at 1 Mbit/s", Setup{Servers: three, Work: Work{Backlog: true, ValueSize: 1000, ListKeys: sized(full, 1000, 250)}, Bandwidth: megabit, Queue: megabyte}},
		{"The first Put over a 400 ms round trip", Setup{Servers: one, Work: Work{Writers: 1, Calls: 1}, RoundTrip: 400 * time.Millisecond}},
		{"One follower whose peers are 300 ms away", Setup{
			Servers: three, OneFollower: true, PeerRoundTrip: 300 * time.Millisecond,
			Work: Work{Readers: 2, Writers: 1, Calls: sized(full, 20, 3), ValueSize: 5000, Deadline: sized(full, 2*time.Second, time.Minute)},
		}},
		{"The client's network is down for 4 s", Setup{
			Servers: three, At: 300 * time.Millisecond, Outage: 4 * time.Second, RoundTrip: 10 * time.Millisecond,
			Work: Work{Writers: 8, Readers: 1, Calls: 100, ValueSize: 1000, Deadline: 30 * time.Second},
		}},
		{"The client is paused", Setup{
			Servers: three, At: 300 * time.Millisecond, Pause: sized(full, 6*time.Second, 3500*time.Millisecond), RoundTrip: 10 * time.Millisecond,
			Work: Work{Writers: 8, Readers: 8, Calls: 50, ValueSize: 1000},
		}},
		{"300 callers, four streams per member", Setup{
			Servers: Servers{Members: 3, MaxStreams: 4}, RoundTrip: 50 * time.Millisecond,
			Work: Work{Writers: 150, Readers: 150, Calls: 1, ValueSize: 1000, Backlog: true},
		}},
		{"A burst of Gets and Puts", Setup{Servers: three, Work: Work{Readers: sized(full, 50_000, 4000), Writers: sized(full, 50_000, 4000), Calls: 1, ValueSize: 256}}},
		{"2,000 readers and 2,000 writers", Setup{Servers: three, Work: Work{Readers: 2000, Writers: 2000, Calls: sized(full, 20, 2), ValueSize: 256}}},
		{"500 dead endpoints beside the members", Setup{Servers: three, DeadEndpoints: 500, Work: Work{Readers: 1, Calls: 10, ValueSize: 5000, Idle: sized(full, 10*time.Second, time.Second)}}},
	}
}

// Compare is [Compare] on a cluster of the scenario's own, with hedges counted.
func (s Scenario) Compare(ctx context.Context) (stock, ours Result, err error) {
	c, err := s.Start(ctx)
	if err != nil {
		return stock, ours, err
	}
	defer c.Close()
	s.CountHedges, s.Deadline = true, cmp.Or(s.Deadline, 2*time.Minute)
	return Compare(ctx, c, s.Setup)
}

// UsesAllCores tells whether much of the work meets no limit but the CPU. Writes do
// that on any client link, since the members pass them on to each other.
func (s Scenario) UsesAllCores() bool {
	unlimitedRanges := s.Listers > 0 && s.Bandwidth == 0
	manyWrites := s.Writers > 1000 || s.Writers*s.ValueSize > 10*megabyte
	return unlimitedRanges || manyWrites || s.DeadEndpoints > 0
}

// Limits returns the most failed calls, bytes, hedges and dials that Outrigger may have, given clientv3's.
func (s Scenario) Limits(stock Result) Result {
	const probes = 1000 // bytes from each member, to say who it is
	most := Result{
		Failed:    stock.Failed,
		BytesSent: stock.BytesSent*11/10 + int64(s.Members)*probes,
		Hedges:    2 + (s.Readers+s.Listers)*s.Calls/10,
		Dials:     s.Members,
	}
	if s.Outage > 0 {
		most.Dials *= 2
	}
	return most
}
