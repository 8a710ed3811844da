// Package health keeps what a client knows of each etcd member and of the cluster.
//
// Ordinary traffic is the evidence. A call that is overdue puts its member in
// doubt and starts a round of probes. If another member proves quorum while that
// one does not, it is out; if none does, the cluster is electing or overloaded,
// and nobody is out. A member comes back on fresh proof, never on a timer.
//
// The rules are a state machine with no clock and no I/O. A [Monitor] drives it,
// sends the probes it asks for, and publishes each new [Snapshot].
package health

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// State is the verdict on one endpoint.
type State uint8

const (
	// Connecting endpoints have not yet shown who they are and that they reach a quorum.
	Connecting State = iota
	// Healthy members proved quorum and have given no cause for doubt since.
	Healthy
	// Suspect members owe an answer. Proof of quorum makes them Healthy; continued
	// silence while another member answers puts them out.
	Suspect
	// Standby endpoints are left unconnected on purpose, until they are needed.
	Standby
	// Unreachable endpoints have no connection. They are redialed about once a second.
	Unreachable
	// Silent members are connected but answer nothing, while another proves quorum.
	// A run of prompt proofs brings them back, as it does Partitioned and Slow ones.
	Silent
	// Partitioned members answer, but cannot prove quorum while another can.
	Partitioned
	// Slow members prove quorum, but far later than the others.
	Slow
	// Learner members do not vote and refuse most calls. Promotion makes them Healthy.
	Learner
	// Foreign endpoints answer for another cluster. They get no call for as long as they do.
	Foreign
)

func (s State) String() string {
	return [...]string{"connecting", "healthy", "suspect", "standby", "unreachable", "silent", "partitioned", "slow", "learner", "foreign"}[s]
}

// Out reports whether the endpoint has been found unfit for calls.
func (s State) Out() bool { return s >= Unreachable }

func (s State) ejected() bool { return s == Silent || s == Partitioned || s == Slow }

// Quorum is what the client knows of the cluster's ability to commit.
type Quorum uint8

const (
	// InDoubt means that no member has proven quorum since one fell under suspicion.
	// Writes wait in the client.
	InDoubt Quorum = iota
	// Proven means that a member has proven quorum since the last cause for doubt.
	Proven
	// Stalled means that the doubt has outlasted a hiccup, as in an election.
	// Linearizable reads wait too.
	Stalled
	// Lost means that the doubt has outlasted an election.
	Lost
)

func (q Quorum) String() string {
	return [...]string{"in doubt", "proven", "stalled", "lost"}[q]
}

// Role is a member's part in Raft.
type Role uint8

const (
	// RoleUnknown is the role of members whose status the client may not read, or has not yet.
	RoleUnknown Role = iota
	// RoleFollower is a voting member that does not lead.
	RoleFollower
	// RoleLeader is the leader.
	RoleLeader
	// RoleLearner is a member that does not vote.
	RoleLearner
)

func (r Role) String() string {
	return [...]string{"unknown", "follower", "leader", "learner"}[r]
}

// Member is what is known of one endpoint and of the member behind it.
type Member struct {
	// Endpoint is the address that the client dials.
	Endpoint string
	// ID is the member's ID. It is 0 if unknown, or if a proxy answers for several members.
	ID uint64
	// Proxy is whether one connection has answered for several members.
	Proxy bool
	// ClusterID is the cluster that the endpoint last answered for, or 0.
	ClusterID uint64
	// State is the verdict, and Reason its cause in plain words.
	State  State
	Reason string
	Role   Role
	// Version is the server's version, if its status could be read.
	Version string
	// Term and Revision are the latest that the endpoint has reported.
	Term     uint64
	Revision int64
	// Latency is the usual duration of a small read.
	Latency time.Duration
	// Answering is whether the endpoint responds for this cluster, with quorum or without.
	Answering bool
	// Faults counts lost connections, failed probes and ejections.
	Faults uint64
	// Silences counts the connections that were given up because nothing passed.
	Silences uint64
	// Redials counts all connections that the client replaced, those included.
	Redials uint64
}

// Snapshot is the cluster as one client sees it. It never changes once published.
type Snapshot struct {
	// ClusterID is the cluster that the client serves, or 0 if unknown.
	ClusterID uint64
	// Leader is the leader's member ID, or 0 if unknown.
	Leader uint64
	// Term is the highest Raft term that came with proof of quorum.
	Term   uint64
	Quorum Quorum
	// Leaderless is whether quorum is lost and every member that answers says it has no leader.
	Leaderless bool
	// Writer is the endpoint best placed to take writes: the leader's, or else that
	// of a member which reaches it. It is empty while writes must wait.
	Writer  string
	Members []Member
}

// String gives the state of the quorum and of each endpoint, with its reason, on one line.
func (s Snapshot) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "quorum %v", s.Quorum)
	for _, m := range s.Members {
		fmt.Fprintf(&b, "; %s %v", m.Endpoint, m.State)
		if m.Reason != "" {
			fmt.Fprintf(&b, " (%s)", m.Reason)
		}
	}
	return b.String()
}

// Clone returns a copy that shares no memory with s.
func (s Snapshot) Clone() Snapshot {
	s.Members = slices.Clone(s.Members)
	return s
}
