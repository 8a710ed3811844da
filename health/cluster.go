package health

import "time"

// clusterChoice is which cluster the client serves: that of most of its endpoints.
type clusterChoice struct {
	// id is 0 if the chosen endpoints may not or do not tell theirs.
	id      uint64
	decided bool
	pinned  bool
	// moved is whether the client has ever left one cluster for another.
	moved     bool
	firstVote time.Time
}

func (ch *clusterChoice) voteCast(now time.Time) {
	if ch.firstVote.IsZero() {
		ch.firstVote = now
	}
}

// belongs reports whether m may be taken for a member of the served cluster.
func (c *machine) belongs(m *member) bool {
	return c.cluster.decided && (m.ClusterID == 0 || m.ClusterID == c.cluster.id)
}

// chooseCluster follows a majority of all endpoints. An endpoint that is down keeps
// its last vote, so a wiped member cannot win while the real ones restart. A mere
// plurality counts only when no endpoint defends an earlier choice, and the others
// have had their chance to answer.
func (c *machine) chooseCluster(now time.Time) {
	if c.cluster.pinned {
		return
	}
	var best uint64
	var bestVotes, incumbentVotes, awaited int
	voters := c.voters()
	var tied bool
	for _, m := range c.members {
		if m.hearsay {
			continue
		}
		if !m.voted {
			if m.State != Unreachable && m.status.failures == 0 {
				awaited++
			}
			continue
		}
		// A sole endpoint may be a load balancer with one wiped member behind it.
		if c.cluster.decided && m.ClusterID == c.cluster.id || c.cluster.id != 0 && voters == 1 && m.streak < soleStreak {
			incumbentVotes++
		}
		switch votes := c.votesFor(m.ClusterID); {
		case votes > bestVotes:
			best, bestVotes, tied = m.ClusterID, votes, false
		case votes == bestVotes && m.ClusterID != best:
			tied = true
		}
	}
	if bestVotes == 0 || tied || c.cluster.decided && (best == c.cluster.id || best == 0) {
		return
	}
	majority := 2*bestVotes > voters && (voters > 1 || incumbentVotes == 0)
	// When all addresses change at once, the first to answer may be a wiped member.
	unopposed := c.cluster.id == 0 || incumbentVotes == 0 && bestVotes > 1
	if majority || unopposed && (awaited == 0 || c.waitedForVotes(now, best)) {
		if c.cluster.id != 0 {
			c.term, c.leader, c.leaderUnsure, c.cluster.moved = 0, 0, now, true
		}
		c.cluster.id, c.cluster.decided = best, true
	}
}

// waitedForVotes reports whether the endpoints that stay silent need not be waited for.
// They must be if the cluster that has answered is too small to own them, as a wiped member is.
func (c *machine) waitedForVotes(now time.Time, id uint64) bool {
	if !c.reached(now, c.cluster.firstVote.Add(clusterVoteWait/2)) {
		return false
	}
	var mayOwnAll bool
	for _, m := range c.members {
		if m.identified && !m.hearsay && m.ClusterID == id {
			m.sizeWanted = true
			// A wiped member has no auth, so one that denies its member list is not wiped.
			mayOwnAll = mayOwnAll || m.list.last == success && (m.clusterSize == 0 || m.clusterSize >= c.voters())
		}
	}
	return mayOwnAll && c.reached(now, c.cluster.firstVote.Add(clusterVoteWait))
}

// clusterVoteWait is how long a new client waits for endpoints that stay silent
// before it trusts the minority that has answered.
const clusterVoteWait = 200 * time.Millisecond

// soleStreak is how many connections in a row a sole endpoint must answer for a new cluster.
// A balancer that picks at random among three hits a wiped member so often twice in a million tries.
const soleStreak = 12

// voters counts the endpoints that were given, or have been healthy.
func (c *machine) voters() (n int) {
	for _, m := range c.members {
		if !m.hearsay {
			n++
		}
	}
	return n
}

// learnCluster records the ID in a reply.
func (c *machine) learnCluster(m *member, id uint64) {
	if id == m.ClusterID {
		return
	}
	// Members that deny their status reveal the ID in the first reply to a call. The
	// others, which may be down, must not outvote that with their silence.
	if c.cluster.decided && c.cluster.id == 0 && (m.State == Healthy || m.State == Suspect) {
		c.cluster.id = id
	}
	m.ClusterID, m.streak = id, 1
}

func (c *machine) votesFor(id uint64) (votes int) {
	for _, m := range c.members {
		if m.voted && !m.hearsay && m.ClusterID == id {
			votes++
		}
	}
	return votes
}
