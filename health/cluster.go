package health

import (
	"time"

	"github.com/outrigger/outrigger/internal/timing"
)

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
		if m.advertised {
			continue
		}
		if !m.voted {
			if m.State != Unreachable && m.status.failures == 0 {
				awaited++
			}
			continue
		}
		// A sole endpoint may be a load balancer with one wiped member behind it.
		unconfirmed := c.cluster.id != 0 && voters == 1 && m.streak < soleEndpointVotes
		if unconfirmed || c.cluster.decided && m.ClusterID == c.cluster.id {
			incumbentVotes++
		}
		switch votes := c.votesFor(m.ClusterID); {
		case votes > bestVotes:
			best, bestVotes, tied = m.ClusterID, votes, false
		case votes == bestVotes && m.ClusterID != best:
			tied = true
		}
	}
	unchanged := c.cluster.decided && (best == c.cluster.id || best == 0)
	if bestVotes == 0 || tied || unchanged {
		return
	}
	majority := 2*bestVotes > voters && (voters > 1 || incumbentVotes == 0)
	// When all addresses change at once, the first to answer may be a wiped member.
	unopposed := c.cluster.id == 0 || incumbentVotes == 0 && bestVotes > 1
	if majority || unopposed && (awaited == 0 || c.waitedForVotes(now, best)) {
		if c.cluster.id != 0 {
			c.forgetLeader(now, 0)
			c.cluster.moved = true
		}
		c.cluster.id, c.cluster.decided = best, true
	}
}

// waitedForVotes reports whether the endpoints that stay silent need not be waited for.
// They must be if the cluster that has answered is too small to own them, as a wiped member is.
func (c *machine) waitedForVotes(now time.Time, id uint64) bool {
	if !c.reached(now, c.cluster.firstVote.Add(timing.ClusterVote/2)) {
		return false
	}
	var mayOwnAll bool
	for _, m := range c.members {
		if m.identified && !m.advertised && m.ClusterID == id {
			m.sizeWanted = true
			// A wiped member has no auth, so one that denies its member list is not wiped.
			mayOwnAll = mayOwnAll || m.list.last == success && (m.clusterSize == 0 || m.clusterSize >= c.voters())
		}
	}
	return mayOwnAll && c.reached(now, c.cluster.firstVote.Add(timing.ClusterVote))
}

// soleEndpointVotes is how many connections in a row a sole endpoint must answer for a new cluster.
// A balancer that picks at random among three hits a wiped member so often twice in a million tries.
const soleEndpointVotes = 12

// voters counts the endpoints that were given, or have been healthy.
func (c *machine) voters() (n int) {
	for _, m := range c.members {
		if !m.advertised {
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
		if m.voted && !m.advertised && m.ClusterID == id {
			votes++
		}
	}
	return votes
}
