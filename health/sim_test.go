package health

import (
	"slices"
	"time"

	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/timing"
)

// sim runs the machine against simulated members, in steps of one millisecond.
type sim struct {
	now     time.Time
	machine *machine
	nodes   []*node
	term    uint64
	// leader is nil during an election.
	leader *node

	requests []*request
	probes   int
	// callEvery is the interval of the caller's reads, or 0 for a quiet client.
	callEvery time.Duration
	// writeEvery is the same for its writes.
	writeEvery time.Duration
	turn       int
	// spares counts the dials beside a connection.
	spares int
	// ejections counts the times that a member was put out while connected.
	ejections int
}

// node is the truth about one member.
type node struct {
	*member
	name        string
	id, cluster uint64
	roundTrip   time.Duration
	latency     evidence.Latency

	down, frozen, isolated, defragmenting, learner, statusDenied, wiped bool
	// blackholed members serve their peers, and readsHang ones all but linearizable reads.
	blackholed, readsHang bool
	// busyUntil is when the client's own bytes stop filling the link, and full whether no stream is free.
	busyUntil time.Time
	full      bool
}

func (n *node) observe(took, ceiling time.Duration) {
	n.latency.Observe(took, ceiling)
	n.Latency, n.patience = n.latency.Usual(), n.latency.Limit()
}

type request struct {
	node *node
	sent time.Time
	// action is a probe's kind; calls are probeRead with call set.
	action        action
	call, overdue bool
	write         bool
}

func newSim(names ...string) *sim {
	s := &sim{now: time.Unix(1, 0), term: 2}
	s.machine = newMachine(s.now)
	for i, name := range names {
		s.nodes = append(s.nodes, &node{member: s.machine.add(name), name: name, id: uint64(i + 1), cluster: 1, roundTrip: time.Millisecond})
	}
	s.leader = s.nodes[0]
	return s
}

func (s *sim) node(name string) *node {
	return s.nodes[slices.IndexFunc(s.nodes, func(n *node) bool { return n.name == name })]
}

func (s *sim) elect(n *node) { s.term, s.leader = s.term+1, n }

func (s *sim) run(d time.Duration) {
	for end := s.now.Add(d); s.now.Before(end); {
		s.step()
	}
}

// step calls advance only when a monitor would: on evidence, or at the booked time.
func (s *sim) step() {
	s.now = s.now.Add(time.Millisecond)
	news := s.connect()
	s.call()
	for _, n := range s.nodes {
		n.flow.Owed = n.full && s.callEvery != 0
	}
	s.requests = slices.DeleteFunc(s.requests, func(r *request) bool {
		done, told := s.deliver(r)
		news = news || told
		return done
	})
	if !news && (s.machine.wake.IsZero() || s.now.Before(s.machine.wake)) {
		return
	}
	ejected := s.ejected()
	for _, o := range s.machine.advance(s.now) {
		n := s.node(o.member.Endpoint)
		switch o.action {
		case redial:
			s.drop(n)
		case dialBeside:
			s.spares++
		case dropSpares:
		default:
			s.probes++
			s.requests = append(s.requests, &request{node: n, sent: s.now, action: o.action})
			track := n.track(o.action)
			track.left.Received, track.queued = n.flow.Received, n.full
		}
	}
	s.ejections += max(s.ejected()-ejected, 0)
}

func (s *sim) ejected() (count int) {
	for _, n := range s.nodes {
		if n.State.ejected() {
			count++
		}
	}
	return count
}

func (s *sim) drop(n *node) {
	s.requests = slices.DeleteFunc(s.requests, func(r *request) bool { return r.node == n })
}

func (s *sim) connect() (news bool) {
	for _, n := range s.nodes {
		switch {
		case n.down && n.State != Unreachable:
			s.drop(n)
			s.machine.disconnected(s.now, n.member, "refused")
			news = true
		case !n.down && !n.frozen && !n.blackholed && !n.connected:
			s.machine.connected(s.now, n.member)
			n.latency.Guess(n.roundTrip)
			n.Latency, n.patience = n.latency.Usual(), n.latency.Limit()
			news = true
		case s.now.Before(n.busyUntil) && !n.frozen:
			n.flow.Received += 1000
			n.flow.Heard, n.flow.Large = s.now, s.now
		}
	}
	return news
}

func (s *sim) call() {
	if s.writeEvery != 0 && s.now.UnixNano()%int64(s.writeEvery) == 0 && s.machine.writer != nil {
		s.requests = append(s.requests, &request{node: s.node(s.machine.writer.Endpoint), sent: s.now, call: true, write: true})
	}
	if s.callEvery == 0 || s.now.UnixNano()%int64(s.callEvery) != 0 {
		return
	}
	for range s.nodes {
		s.turn++
		if n := s.nodes[s.turn%len(s.nodes)]; n.State == Healthy {
			s.requests = append(s.requests, &request{node: n, sent: s.now, call: true})
			return
		}
	}
}

func (s *sim) deliver(r *request) (done, news bool) {
	n, age := r.node, s.now.Sub(r.sent)
	rep, answered := s.answer(r)
	switch {
	case answered && age >= n.roundTrip:
	case s.now.Before(n.busyUntil) && !n.frozen:
		return false, false // as package retry and the prober see it, no time has passed
	case age >= timing.ProbeTimeout && !n.full:
		rep = report{answer: noAnswer}
	case r.call && !r.overdue && age >= n.patience+s.machine.queueing:
		r.overdue = true
		s.machine.overdue(s.now, n.member, r.sent, !r.write)
		return false, true
	default:
		return false, false
	}
	rep.sent = r.sent
	if rep.answer != noAnswer {
		n.flow.Heard, n.flow.Answered = s.now, evidence.Latest(n.flow.Answered, r.sent)
	}
	if r.action == probeRead && rep.answer == success && !n.State.Out() {
		n.observe(age, n.patience)
	}
	switch track := n.track(r.action); {
	case r.call && rep.answer == success:
		if n.proven = evidence.Latest(n.proven, r.sent); !r.write {
			n.readProven = evidence.Latest(n.readProven, r.sent)
		}
		s.machine.heard(s.now, n.member, rep.header, true)
	case !r.call && (rep.answer == success || track.sent.Equal(r.sent)):
		s.machine.probeDone(s.now, n.member, r.action, rep)
	}
	return true, true
}

func (s *sim) answer(r *request) (report, bool) {
	n := r.node
	h := header{cluster: n.cluster, member: n.id, term: s.term}
	led := s.leader != nil && !s.leader.down && !s.leader.frozen && !s.leader.isolated && !n.isolated
	switch {
	case n.frozen || n.blackholed || n.full || s.now.Before(n.busyUntil):
		return report{}, false
	case r.action == probeRead && n.readsHang && !r.write:
		return report{}, false
	case r.action == probePing:
		return report{answer: refusal}, true
	case r.action == probeList && n.wiped:
		return report{answer: success, members: 1}, true
	case r.action == probeList:
		return report{answer: success, members: len(s.nodes)}, true
	case n.defragmenting:
		return report{}, false
	case r.action == probeRead && n.learner:
		return report{answer: refusal, learner: true}, true
	case r.action == probeRead:
		return report{answer: success, header: h}, led
	case n.statusDenied:
		return report{answer: success, learner: n.learner, leaderless: !led}, true
	case !led:
		h.term += 100 // without pre-vote, a member that is cut off keeps raising its term
		return report{answer: success, header: h, version: "3.7.0", learner: n.learner, leaderless: true}, true
	}
	return report{answer: success, header: h, version: "3.7.0", learner: n.learner, leader: s.leader.id}, true
}
