package pool

import (
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/connectivity"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/release"
	"github.com/outrigger/outrigger/internal/rpc"
)

// View is a snapshot made ready for routing. It never changes once published.
type View struct {
	health.Snapshot

	// current ends when a newer view replaces this one.
	current context.Context
	retire  context.CancelFunc
	// gatherUntil is set at the start, while some members serve and others are about to.
	gatherUntil time.Time
	// healthy has one entry per member; suspect, answering and connected are
	// what is left for calls that can do with less.
	healthy, suspect, answering, connected []Candidate
}

// Candidate is a member that is fit for some calls. See balancer.Candidate.
type Candidate struct {
	Endpoint string
	ID       uint64
	Writer   bool
	Conn     *Conn
}

func newView(s health.Snapshot, conns map[string]*Conn) *View {
	v := &View{Snapshot: s}
	v.current, v.retire = context.WithCancel(context.Background())
	for _, m := range s.Members {
		conn := conns[m.Endpoint]
		if conn == nil || conn.Link() == nil {
			continue
		}
		c := Candidate{Endpoint: m.Endpoint, ID: m.ID, Writer: m.Endpoint == s.Writer, Conn: conn}
		if m.State == health.Healthy {
			v.addHealthy(c)
		}
		if m.State == health.Suspect {
			v.suspect = append(v.suspect, c)
		}
		if m.Answering {
			v.answering = append(v.answering, c)
		}
		if m.State != health.Foreign {
			v.connected = append(v.connected, c)
		}
	}
	return v
}

// Healthy returns one candidate for each healthy member. The caller must not change them.
func (v *View) Healthy() []Candidate { return v.healthy }

// addHealthy keeps a member with two URLs from taking a double share.
func (v *View) addHealthy(c Candidate) {
	i := slices.IndexFunc(v.healthy, func(other Candidate) bool { return c.ID != 0 && other.ID == c.ID })
	switch {
	case i < 0:
		v.healthy = append(v.healthy, c)
	case c.Writer:
		v.healthy[i] = c
	}
}

// Changed is closed when a newer view replaces this one.
func (v *View) Changed() <-chan struct{} { return v.current.Done() }

// AfterChange runs f on a goroutine of its own when [View.Changed] is closed, unless stopped first.
func (v *View) AfterChange(f func()) (stop func() bool) { return context.AfterFunc(v.current, f) }

// Member returns the verdict on a connection. One that has left the pool still
// finishes its calls, and has no verdict.
func (v *View) Member(c *Conn) (health.Member, bool) {
	for _, m := range v.Members {
		if m.Endpoint == c.name {
			return m, true
		}
	}
	return health.Member{}, false
}

// candidates returns the members that can serve a call with the given need.
func (v *View) candidates(need rpc.Need) []Candidate {
	needsNoQuorum := need == rpc.NeedLocalRead || need == rpc.NeedStream && v.Quorum == health.Lost && !v.all(health.Learner)
	switch {
	case need == rpc.NeedWrite || need == rpc.NeedLeader:
		if v.Quorum != health.Proven {
			return nil
		}
		return v.healthy
	case len(v.healthy) > 0:
		return v.healthy
	case need == rpc.NeedNamed:
		return v.connected
	case needsNoQuorum && len(v.answering) > 0:
		return v.answering
	case need == rpc.NeedLocalRead || v.Quorum == health.InDoubt:
		return v.suspect
	}
	return nil
}

// steadyIndex returns the index of the same candidate for a turn, for as long as that one is fit.
func (v *View) steadyIndex(turn uint64, candidates []Candidate) int {
	members := uint64(len(v.Members))
	if i := slices.IndexFunc(candidates, func(c Candidate) bool { return c.Endpoint == v.Members[turn%members].Endpoint }); i >= 0 {
		return i
	}
	return rotate(turn/members, candidates)
}

// failsTLS reports whether TLS verification, by either side, has failed on every endpoint.
func (v *View) failsTLS() bool {
	return v.all(health.Unreachable) && !slices.ContainsFunc(v.Members, func(m health.Member) bool {
		return !strings.Contains(m.Reason, "x509: ") && !strings.Contains(m.Reason, "remote error: tls: ")
	})
}

func (v *View) all(state health.State) bool {
	return len(v.Members) > 0 && !slices.ContainsFunc(v.Members, func(m health.Member) bool { return m.State != state })
}

// Connectivity is the state that gRPC is to show.
func (v *View) Connectivity() connectivity.State {
	switch {
	case len(v.connected) > 0:
		return connectivity.Ready
	case slices.ContainsFunc(v.Members, func(m health.Member) bool { return !m.State.Out() }):
		return connectivity.Connecting
	}
	return connectivity.TransientFailure
}

// ChecksTxnsFully reports whether every member is known to check a write's permissions
// inside a Txn as it does outside. Older ones skip nested Txns, and a Put's lease and
// previous value, so a receipt's Txn would carry a forbidden write past them.
func (v *View) ChecksTxnsFully() bool {
	return len(v.Members) > 0 && !slices.ContainsFunc(v.Members, func(m health.Member) bool {
		return m.State != health.Foreign && !release.Has(m.Version, "3.5.30", "3.6.17")
	})
}
