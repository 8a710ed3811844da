package timing

import "time"

// When a member is suspect, and when it is out.
const (
	// MinOverdue is the least time that any call gets to answer. It is above a busy host's scheduling noise.
	MinOverdue = 25 * time.Millisecond
	// MinGrace is the least time that a suspect gets after a peer has answered. It covers one TCP retransmission.
	MinGrace = 200 * time.Millisecond
	// Late is how far behind a peer a suspect may answer before that is counted against it,
	// and LateWindow how long the count is kept.
	Late       = MinGrace / 2
	LateWindow = 3 * time.Second
	// DisprovedFor is how long a member's errors raise no doubt once a probe has shown them not to be its fault.
	DisprovedFor = 5 * time.Second
)

// How a doubt that no member resolves is graded.
const (
	// QuorumStalled is longer than a hiccup.
	QuorumStalled = MinGrace + 2*MinOverdue
	// QuorumLost is longer than an election with one split vote.
	QuorumLost = 4 * Election
	// ClusterVote is how long a new client waits for silent endpoints before it trusts the minority that has answered.
	ClusterVote = MinGrace
)

// How long a run of prompt proofs an ejected member needs to return.
const (
	// Recovery is longer than the stall that ejects a member.
	Recovery = MinGrace * 3 / 2
	// LateRecovery is for a member that answers in fits, whose good spells are longer.
	LateRecovery = LateWindow / 2
	// A member that fails again within RelapseWindow needs FirstRelapseRecovery, up to [MaxAvoidance].
	RelapseWindow        = 5 * time.Second
	FirstRelapseRecovery = 4 * time.Second
	// FirstShapeAvoidance is how long calls go elsewhere after a member has left one of their shape unanswered.
	FirstShapeAvoidance = time.Second
)

// How often probes are sent.
const (
	// StreamProbe is how old the proof of a member that carries streams may get. With the
	// grace, it lets a watch move within a second.
	StreamProbe = 450 * time.Millisecond
	// QuietStreamProbe is the same once they have been quiet for QuietStream, and it grows evenly
	// until then. With the grace and etcd's catching up, a watch moves within 2.5 s.
	QuietStreamProbe = 2500*time.Millisecond - 2*MinGrace - 2*MinOverdue
	// QuietStream is long enough for a pause between bursts not to count.
	QuietStream = 8 * time.Second
	// BusyStreamProbe is the same while they deliver, which cannot show a member that falls behind by degrees.
	BusyStreamProbe = 30 * time.Second
	// RecoveryProbe leaves no room, between two probes, for a stall that would eject the member again.
	RecoveryProbe = Recovery / 4
	// StatusProbe paces the questions to a member that proves nothing, whose answer an election can change.
	StatusProbe = Election
	// UnusedProbe paces the probes of learners and foreign endpoints, for which no call waits.
	UnusedProbe = 5 * time.Second
	// MaxProbeBackoff bounds the wait after probes that fail at once, which starts at [MinOverdue].
	MaxProbeBackoff = time.Second
	// Each false alarm doubles the wait between a doubt and its probes, so that a jittery
	// cluster is not probed for every hiccup. That wait halves every ProbeDelayHalfLife.
	MaxProbeDelay      = 2 * MinOverdue
	ProbeDelayHalfLife = 15 * time.Second
	// OwnProbe is about how long a client goes by the probes of its group, which say nothing of its own connection.
	OwnProbe = 12 * time.Second
	// UntimedProof is how old a member's proof may get under calls that no interceptor times.
	UntimedProof = 500 * time.Millisecond
	// WriteProof is how old it may be when the member takes a write, lest that go to a leader long gone.
	WriteProof = 5 * time.Second
)

// How long probes may take.
const (
	// ProbeTimeout outlasts etcd's own. A read that waits on a member returns the moment that
	// a leader is elected, so there is no need to poll.
	ProbeTimeout = ServerTimeout + time.Second
	// MaxProbePatience bounds the time that a probe gets because the last ones were all slow.
	MaxProbePatience = 2 * Election
	// SharedProbePatience is the least for a group's probe. When that is overdue every client
	// probes for itself, and a hiccup must not set that off.
	SharedProbePatience = 6 * MinOverdue
)

// Coalesce is how long news may wait that no call depends on, so that a long list of endpoints is reviewed once for much of it.
const Coalesce = 10 * time.Millisecond
