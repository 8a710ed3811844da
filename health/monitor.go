package health

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Config configures a [Monitor]. The zero value is usable.
type Config struct {
	// OnChange receives each new snapshot, in order. It must not block or call the monitor.
	OnChange func(Snapshot)
	// IdleInterval, if set, is the longest that a member goes unprobed.
	IdleInterval time.Duration
	// ClusterID, if set, is the only cluster to serve.
	ClusterID uint64
	// Group, if set, shares probes with other monitors.
	Group *Group
}

// Monitor gathers evidence about a set of endpoints, probes them when the rules ask
// for it, and publishes the verdicts. It runs no goroutine between probes.
type Monitor struct {
	onChange func(Snapshot)
	epoch    time.Time
	ctx      context.Context
	cancel   context.CancelFunc
	work     sync.WaitGroup
	prober   prober
	group    *Group

	current atomic.Pointer[Snapshot]
	// revision is the highest in any reply from the served cluster.
	revision atomic.Int64
	// attentive is set while a proof could change a verdict, and so must not wait
	// for the next probe or timer to be noticed.
	attentive atomic.Bool

	// mu guards the fields below, and orders the calls of onChange.
	mu        sync.Mutex
	machine   *machine
	endpoints map[*member]*Endpoint
	started   bool
	timer     *time.Timer
}

// NewMonitor returns a monitor with no endpoints. It sends no probe before [Monitor.Start].
func NewMonitor(cfg Config) *Monitor {
	m := &Monitor{onChange: cfg.OnChange, group: cfg.Group, epoch: time.Now(), endpoints: map[*member]*Endpoint{}}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	m.machine = newMachine(m.epoch)
	m.machine.idleInterval = cfg.IdleInterval
	m.machine.cluster = clusterChoice{id: cfg.ClusterID, decided: cfg.ClusterID != 0, pinned: cfg.ClusterID != 0}
	m.machine.jitter = func(d time.Duration) time.Duration { return d*3/4 + rand.N(d/2) }
	m.current.Store(&Snapshot{})
	m.timer = time.AfterFunc(time.Hour, func() { m.update(func(time.Time) {}) })
	m.timer.Stop()
	return m
}

// EndpointConfig describes an endpoint to [Monitor.Add].
type EndpointConfig struct {
	Address string
	// Redial is called, on a goroutine of its own, when the connection should be replaced.
	Redial func()
	// Hearsay marks an endpoint that the user did not give. It has no say in which
	// cluster is served until it has been healthy once.
	Hearsay bool
}

// Add starts to track an endpoint.
func (m *Monitor) Add(cfg EndpointConfig) *Endpoint {
	e := &Endpoint{monitor: m, redial: cfg.Redial}
	e.proven.Store(neverProven)
	m.update(func(time.Time) {
		e.member = m.machine.add(cfg.Address)
		e.member.hearsay = cfg.Hearsay
		m.endpoints[e.member] = e
	})
	return e
}

// Start begins probing.
func (m *Monitor) Start() {
	m.update(func(now time.Time) {
		if !m.started {
			m.started, m.machine.unproven = true, now
		}
	})
}

// SetToken gives probes the client's auth token. They prove quorum without one, but
// cannot learn who leads.
func (m *Monitor) SetToken(token string) {
	m.prober.token.Store(&token)
	m.update(func(now time.Time) {
		for _, member := range m.machine.members {
			if member.Version == "" || m.machine.leader == 0 {
				member.statusWanted = now
			}
		}
	})
}

// Snapshot returns the present state, with fresh latencies and revisions.
func (m *Monitor) Snapshot() Snapshot {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.collect()
	return m.machine.snapshot()
}

// Revision returns the highest revision in any reply so far.
func (m *Monitor) Revision() int64 { return m.revision.Load() }

// Rewind lowers [Monitor.Revision], once the cluster's history is known to have gone back.
// It does nothing if that is no longer from.
func (m *Monitor) Rewind(from, to int64) { m.revision.CompareAndSwap(from, to) }

// Close ends all probes and waits for them.
func (m *Monitor) Close() {
	m.mu.Lock()
	m.cancel()
	m.timer.Stop()
	m.mu.Unlock()
	m.work.Wait()
}

// update feeds the machine one piece of evidence and acts on the result.
func (m *Monitor) update(feed func(now time.Time)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	m.collect()
	feed(now)
	if m.ctx.Err() != nil {
		return
	}
	if m.started {
		for _, o := range m.machine.advance(now) {
			m.carryOut(now, o)
		}
		if m.timer.Stop(); !m.machine.wake.IsZero() {
			m.timer.Reset(m.machine.wake.Sub(now))
		}
	}
	m.publish()
}

// collect brings in what calls have recorded without the lock.
func (m *Monitor) collect() {
	for member, e := range m.endpoints {
		if proven := e.proven.Load(); proven != neverProven {
			member.proven = latest(member.proven, m.epoch.Add(time.Duration(proven)))
			member.answered = latest(member.answered, member.proven)
		}
		member.Latency, member.patience = e.Latency(), e.Patience(SmallRead)
		member.Revision = max(member.Revision, e.revision.Swap(0))
	}
}

func (m *Monitor) carryOut(now time.Time, o order) {
	e := m.endpoints[o.member]
	if o.action == redial {
		e.dropLink()
		m.work.Go(e.redial)
		return
	}
	link := e.link
	send := func() report { return m.prober.send(link.ctx, link.conn, o.action) }
	if member := o.member; m.group != nil && o.action == probeRead && m.machine.routine(member) {
		alone, key := send, groupKey{member.Endpoint, member.ClusterID, member.ID}
		member.read.shared = true
		own, patience := !now.Before(e.ownProbeDue), m.machine.probePatience(member)
		send = func() report { return m.group.read(link.ctx, key, own, patience, alone) }
	}
	m.work.Go(func() {
		r := send()
		m.update(func(now time.Time) {
			if e.link == link {
				m.conclude(now, e, o.action, r)
			}
		})
	})
}

func (m *Monitor) conclude(now time.Time, e *Endpoint, a action, r report) {
	took := now.Sub(r.sent)
	if a == probePing {
		m.machine.pingDone(now, e.member, r)
		return
	}
	if a == probeList {
		m.machine.listDone(now, e.member, r)
		return
	}
	if a == probeStatus {
		// The first estimate comes from here: a read may have waited for an election.
		if r.answer == success && e.Latency() == 0 && !e.member.State.Out() {
			e.latency[SmallRead].observe(took, time.Second)
		}
		m.machine.statusDone(now, e.member, r)
		return
	}
	if r.answer == success {
		storeMax(&e.proven, int64(r.sent.Sub(m.epoch)))
		if !r.borrowed {
			e.ownProbeDue = now.Add(ownProbeInterval/2 + rand.N(ownProbeInterval)) // not all in step
		}
		if e.Latency() != 0 && !e.member.State.Out() && !r.borrowed {
			e.latency[SmallRead].observe(took, e.Patience(SmallRead))
		}
	}
	m.machine.readDone(now, e.member, r)
}

func (m *Monitor) publish() {
	attentive := m.machine.quorum != Proven
	for member, e := range m.endpoints {
		e.memberID.Store(member.ID)
		e.clusterID.Store(member.ClusterID)
		e.proxy.Store(member.Proxy)
		attentive = attentive || member.State == Suspect
		if e.verified != nil && (member.State != Healthy || !member.proven.Before(member.wanted)) {
			close(e.verified)
			e.verified = nil
		}
	}
	m.attentive.Store(attentive && m.started)

	next := m.machine.snapshot()
	if sameVerdicts(*m.current.Load(), next) {
		return
	}
	if m.current.Swap(&next).ClusterID != next.ClusterID && m.machine.cluster.moved {
		m.revision.Store(0)
	}
	if m.onChange != nil {
		m.onChange(next.Clone())
	}
}

// sameVerdicts ignores the figures that move with every call.
func sameVerdicts(a, b Snapshot) bool {
	return a.ClusterID == b.ClusterID && a.Leader == b.Leader && a.Term == b.Term &&
		a.Quorum == b.Quorum && a.Leaderless == b.Leaderless && a.Writer == b.Writer &&
		slices.EqualFunc(a.Members, b.Members, func(x, y Member) bool {
			x.Latency, x.Revision = y.Latency, y.Revision
			return x == y
		})
}
