package health

import (
	"slices"
	"time"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/evidence"
)

// machine holds the rules. Evidence and the time go in through its methods;
// advance draws the conclusions.
type machine struct {
	members []*member

	// idleInterval, if set, is how often members are probed with no other cause.
	idleInterval time.Duration
	// sharesProbes makes those for streams cheap enough never to slow down.
	sharesProbes bool
	// jitter spreads a wait, so that many clients do not probe in step.
	jitter func(time.Duration) time.Duration

	cluster clusterChoice
	term    uint64
	leader  uint64
	// leaderUnsure is when the leader last became uncertain; zero if it is known.
	leaderUnsure time.Time

	// revision is the highest in any reply, which was first noticed at advanced.
	revision int64
	advanced time.Time

	started time.Time
	quorum  Quorum
	// unproven is when quorum last ceased to be proven, and regained when it last came to be.
	unproven, regained time.Time
	writer             *member
	// queueing and lagging are how much later than usual any answer may come, for the client's own load and pauses.
	queueing, lagging time.Duration

	// probeDelay is the wait between a doubt and its probes, which false alarms lengthen.
	probeDelay backoff.Decaying

	// wake is the earliest time at which advance has more to do.
	wake time.Time
}

// member is the machine's record of one endpoint.
type member struct {
	Member

	connected bool
	// identified is whether the status probe was answered on this connection.
	identified bool
	// voted is whether it ever was, so that ClusterID counts even if it is 0.
	voted bool
	// advertised endpoints came from the members and not from the user, and have no vote.
	advertised bool
	// streak counts the connections in a row that answered for ClusterID.
	streak int
	// clusterSize is how many members it lists, or 0 if it does not tell. It is asked only if sizeWanted.
	clusterSize int
	sizeWanted  bool
	// loadBalanced is set once two connections have led to different members.
	loadBalanced bool
	// connectedAt, dialed and failedRedials time the dials in search of a better member.
	connectedAt, dialed time.Time
	failedRedials       int
	// racing is set while there may be spare connections.
	racing bool
	// dead is when the connection was found to deliver nothing, or zero.
	dead time.Time
	flow evidence.Flow
	// backlog is that of its read probe.
	backlog evidence.Backlog

	learner    bool
	leaderless bool
	streams    int
	// delivered is when one of those last had events, and carried when the last one began.
	delivered, carried time.Time
	// patience is how long a small read may take before it is overdue.
	patience time.Duration

	// proven is when the latest request that proved quorum was sent, and readProven the latest such read.
	proven, readProven time.Time
	// late counts the recent doubts in which it answered well behind a peer, the last at lateAt.
	late   int
	lateAt time.Time
	// answered is when the latest answer of any kind arrived.
	answered time.Time
	// disproved is when a proof last showed that an error was not the member's fault.
	disproved time.Time
	// wanted asks for proof by a request sent at or after this time.
	wanted time.Time
	// statusWanted asks the same of the status probe.
	statusWanted time.Time

	doubt  doubt
	read   probeTrack
	status probeTrack
	ping   probeTrack
	list   probeTrack
	// padded is the probe that can end an avoidance.
	padded     probeTrack
	avoidances []*avoidance
	ejection   ejection
}

// doubt is an open question about a member. Its zero value is no doubt.
type doubt struct {
	raised time.Time
	// owed is the earliest send time of a request whose success would clear it.
	owed time.Time
	// probed is when the first probe went out, and peerProved when another member first proved quorum.
	probed, peerProved time.Time
	// probeAt holds the probes back after false alarms.
	probeAt time.Time
	// routine doubts, about a new connection, say nothing about the leader.
	routine bool
	// failure marks a doubt raised by an error, not by silence.
	failure bool
	// ofReads marks a doubt that only a read clears, and ofWriter one about the member that took the writes.
	ofReads, ofWriter bool
}

// ejection is a member's time out, and its way back.
type ejection struct {
	active bool
	// recovery is how long a run of prompt proofs must last to end it.
	recovery time.Duration
	// promptSince starts the current run, and late counts the tardy proofs.
	promptSince time.Time
	late        int
	ended       time.Time
}

func (e *ejection) interrupt() { e.promptSince = time.Time{} }

func newMachine(now time.Time) *machine {
	return &machine{started: now, unproven: now, jitter: func(d time.Duration) time.Duration { return d }}
}

func (c *machine) add(endpoint string) *member {
	m := &member{Endpoint: endpoint}
	c.members = append(c.members, m)
	return m
}

func (c *machine) remove(m *member) {
	c.members = slices.DeleteFunc(c.members, func(other *member) bool { return other == m })
}

// advance applies the rules to the evidence so far. It returns what must be done
// now, and leaves in c.wake when to call it again at the latest.
func (c *machine) advance(now time.Time) []order {
	c.wake = time.Time{}
	c.chooseCluster(now)
	for _, m := range c.members {
		progress := now
		if m.read.inFlight {
			progress = evidence.Latest(m.read.sent, m.proven, m.flow.Large)
		}
		m.backlog.Update(c.queueing, progress)
		c.applyAnswers(now, m)
	}
	for _, m := range c.members {
		c.compareWithPeers(now, m)
	}
	c.gradeQuorum(now)
	c.chooseWriter()
	return c.orders(now)
}

// allowance is how much later than usual m's answers may come.
func (c *machine) allowance(m *member) time.Duration { return m.backlog.Queueing + c.lagging }

// reached reports whether t has come, and otherwise books a wake-up for it.
func (c *machine) reached(now, t time.Time) bool {
	if !now.Before(t) {
		return true
	}
	if c.wake.IsZero() || t.Before(c.wake) {
		c.wake = t
	}
	return false
}

func (c *machine) snapshot() Snapshot {
	s := Snapshot{ClusterID: c.cluster.id, Leader: c.leader, Term: c.term, Quorum: c.quorum}
	if c.writer != nil {
		s.Writer = c.writer.Endpoint
	}
	s.Members = make([]Member, 0, len(c.members))
	var answering, leaderless int
	for _, m := range c.members {
		public := m.Member
		public.Role = c.role(m)
		public.Answering = c.answering(m)
		if public.Answering {
			answering++
			if m.leaderless {
				leaderless++
			}
		}
		if m.State == Suspect && c.quorum == Lost {
			public.Reason = "answers nothing"
			if public.Answering {
				public.Reason = "answers, but has no quorum"
			}
		}
		if m.State == Suspect && !m.dead.IsZero() {
			public.Reason = deadReason
		}
		if avoided := m.avoided(); m.State == Healthy && len(avoided) > 0 {
			public.Reason = "has left a call of " + avoided[0].Method.Name + " unanswered"
		}
		s.Members = append(s.Members, public)
	}
	s.Leaderless = c.quorum == Lost && answering > 0 && answering == leaderless
	return s
}

func (c *machine) role(m *member) Role {
	switch {
	case m.learner:
		return RoleLearner
	case m.ID == 0 || c.leader == 0 || m.State == Foreign:
		return RoleUnknown
	case m.ID == c.leader:
		return RoleLeader
	}
	return RoleFollower
}

func (c *machine) answering(m *member) bool {
	return m.known() && c.belongs(m) && m.State != Silent && !m.answered.Before(m.doubt.raised)
}

// known reports whether the member has a connection, and has said on it who it is.
func (m *member) known() bool { return m.connected && m.identified }
