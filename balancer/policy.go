package balancer

import (
	"slices"
	"sync"
	"time"

	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
)

// Policy chooses among the members that are fit for a call. Health, hedging and write
// safety apply under every policy: it is never shown a member that is out, and is not
// asked while a write has to wait.
type Policy interface {
	// Pick returns an index into candidates, which is not empty. It may reorder them, but not keep them.
	// It is called concurrently, for every call, and must not block.
	Pick(call Call, candidates []Candidate) int
}

// Need is what a call requires of the member that serves it.
type Need = rpc.Need

const (
	// Read needs a member that reaches a quorum.
	Read Need = rpc.NeedRead
	// LocalRead prefers such a member, but any that answers will do.
	LocalRead Need = rpc.NeedLocalRead
	// Write goes through the leader.
	Write Need = rpc.NeedWrite
	// Stream is a watch, which keeps to one member.
	Stream Need = rpc.NeedStream
)

// Call is what a [Policy] knows of a call.
type Call struct {
	// Need is [Read], [LocalRead], [Write] or [Stream].
	Need Need
	// Turn counts the calls with this need. For a stream it is steady instead: the index of
	// the candidate that spreads streams best. A stream moves, in time, to the one picked for it.
	Turn uint64
}

// Candidate is a member that is fit for a call.
type Candidate struct {
	// Endpoint is the address that the client dials.
	Endpoint string
	// ID is the member's ID, or 0 if unknown.
	ID uint64
	// Writer marks the leader. If the client cannot reach or identify the leader,
	// it marks the member that writes go through instead.
	Writer bool

	conn *pool.Conn
}

// Latency is the usual duration of a small read on the member.
func (c Candidate) Latency() time.Duration {
	if c.conn == nil { // made by a policy's test
		return 0
	}
	return c.conn.Latency()
}

// InFlight is the number of this client's unary calls that the member has yet to answer.
func (c Candidate) InFlight() int {
	if c.conn == nil {
		return 0
	}
	return int(c.conn.InFlight.Load())
}

// Default sends writes to the leader, and reads to each member in turn. When the client's
// own writes queue for the leader's connection, the other members take some.
func Default() Policy { return leaderWrites{} }

// RoundRobin sends every call, writes too, to each member in turn. A follower's failure
// can then leave a write's outcome unknown, which under [Default] only the leader's can.
func RoundRobin() Policy { return roundRobin{} }

// LeaderOnly sends every call to the leader.
func LeaderOnly() Policy { return leaderOnly{} }

// LeastLatency sends writes to the leader, and keeps reads and watches on the nearest
// member until the calls in flight there make another quicker.
func LeastLatency() Policy { return leastLatency{} }

// Pinned holds one connection, for fleets so large that one per member is too many. It
// dials the other endpoints only at the start and when its member gives cause for doubt.
// A policy that wraps it does not pin.
func Pinned() Policy { return pinned{} }

// usePolicy has a pool ask the policy, with a copy of the candidates that all calls share.
func usePolicy(cfg *pool.Config, policy Policy) {
	copies := sync.Pool{New: func() any { return new([]Candidate) }}
	_, cfg.Pinned = policy.(pinned)
	cfg.Pick = func(need Need, turn uint64, shared []pool.Candidate) *pool.Conn {
		own, _ := copies.Get().(*[]Candidate)
		defer copies.Put(own)
		*own = slices.Grow((*own)[:0], len(shared))
		for _, c := range shared {
			*own = append(*own, Candidate{Endpoint: c.Endpoint, ID: c.ID, Writer: c.Writer, conn: c.Conn})
		}
		// An index out of range is wrapped, which is kinder than a panic in every call.
		picked := rotate(uint64(policy.Pick(Call{Need: need, Turn: turn}, *own)), *own)
		return (*own)[picked].conn
	}
}

type roundRobin struct{}

func (roundRobin) Pick(call Call, candidates []Candidate) int { return rotate(call.Turn, candidates) }

// pinned has nothing to choose: its pool offers one candidate.
type pinned struct{ roundRobin }

type leaderOnly struct{}

func (leaderOnly) Pick(call Call, candidates []Candidate) int {
	if i := slices.IndexFunc(candidates, func(c Candidate) bool { return c.Writer }); i >= 0 {
		return i
	}
	return rotate(call.Turn, candidates)
}

type leaderWrites struct{}

func (leaderWrites) Pick(call Call, candidates []Candidate) int {
	if call.Need == Write {
		return pickForWrite(call, candidates)
	}
	return rotate(call.Turn, candidates)
}

// pickForWrite takes the leader, unless the client's own writes queue for it. One
// connection's bandwidth and streams would then be a third of what clientv3 has.
func pickForWrite(call Call, candidates []Candidate) int {
	best := leaderOnly{}.Pick(call, candidates)
	link := candidates[best].link()
	if link == nil || !link.Backlogged() {
		return best
	}
	for i, c := range candidates {
		if other := c.link(); other != nil && other.Outstanding() < link.Outstanding() {
			best, link = i, other
		}
	}
	return best
}

func (c Candidate) link() *evidence.Link {
	if c.conn == nil {
		return nil
	}
	return c.conn.Link()
}

type leastLatency struct{}

// exploreEvery is how rarely a read goes to a far member, to keep its latency known.
const exploreEvery = 128

// Pick is the power of two choices, of which the first is always the nearest member.
// Two random ones among three would send a third of all reads out of the zone.
func (leastLatency) Pick(call Call, candidates []Candidate) int {
	if call.Need == Write {
		return pickForWrite(call, candidates)
	}
	nearest, other := 0, rotate(call.Turn, candidates)
	for i, c := range candidates {
		if c.Latency() < candidates[nearest].Latency() {
			nearest = i
		}
	}
	cost := func(i int) time.Duration { return candidates[i].Latency() * time.Duration(candidates[i].InFlight()+1) }
	switch {
	case call.Need == Stream:
		// A margin keeps streams from chasing noise.
		if candidates[other].Latency() < 2*candidates[nearest].Latency()+time.Millisecond {
			return other
		}
	case call.Turn%exploreEvery == 0:
		return rotate(call.Turn/exploreEvery, candidates)
	case cost(other) < cost(nearest):
		return other
	}
	return nearest
}

func rotate(turn uint64, candidates []Candidate) int { return int(turn % uint64(len(candidates))) }
