package health

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/wait"
)

// Monitor gathers evidence about a set of endpoints, probes them when the rules ask for it, and
// publishes the verdicts. It runs no goroutine between probes.
//
// The balancer makes and feeds one for each gRPC connection. Programs read it through client.Health.
type Monitor struct {
	onChange func(Snapshot)
	cluster  *evidence.Cluster
	group    *Group
	token    atomic.Pointer[probeToken]
	// stalled is whether no member has proven quorum for longer than a hiccup.
	stalled atomic.Bool
	ctx     context.Context
	cancel  context.CancelFunc
	work    sync.WaitGroup

	// mu guards the fields below, and orders the calls of onChange.
	mu        sync.Mutex
	machine   *machine
	endpoints map[*member]*endpoint
	published Snapshot
	started   bool
	// deferred is set while the timer owes an update to updateSoon.
	deferred bool
	timer    *time.Timer
	// queueing is the recent peak of the load's. A member can still be applying a burst that is over.
	queueing backoff.Decaying
}

// NewMonitor returns a monitor with no endpoints, which sends no probe before [Monitor.Start]. group may
// be nil. onChange receives each new snapshot, in order; it must not block or call the monitor.
func NewMonitor(cluster *evidence.Cluster, cfg evidence.MonitorConfig, group *Group, onChange func(Snapshot)) *Monitor {
	m := &Monitor{onChange: onChange, cluster: cluster, group: group, machine: newMachine(time.Now()), endpoints: map[*member]*endpoint{}}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	m.machine.idleInterval, m.machine.sharesProbes = cfg.IdleInterval, group != nil
	m.machine.cluster = clusterChoice{id: cfg.ClusterID, decided: cfg.ClusterID != 0, pinned: cfg.ClusterID != 0}
	m.machine.jitter = func(d time.Duration) time.Duration { return backoff.Jitter(d, 0.25) }
	m.timer = wait.Timer(m.tick)
	return m
}

// Add starts to track an endpoint. One that is only advertised, and was not given by the
// user, has no say in which cluster is served until it has been healthy once.
func (m *Monitor) Add(address string, dialer evidence.Dialer, advertised bool) *evidence.Endpoint {
	e := &endpoint{monitor: m, dialer: dialer}
	e.evidence = m.cluster.NewEndpoint(e)
	m.updateSoon(func(c *machine, _ time.Time) {
		e.member = c.add(address)
		e.member.advertised = advertised
		m.endpoints[e.member] = e
		e.collect()
	})
	return e.evidence
}

// Start begins probing.
func (m *Monitor) Start() {
	m.update(func(c *machine, now time.Time) {
		if !m.started {
			m.started, c.unproven = true, now
		}
	})
}

// SetToken gives probes the client's auth token. They prove quorum without one, but
// cannot learn who leads.
func (m *Monitor) SetToken(token evidence.Token) {
	t := &probeToken{Token: token}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	m.token.Store(t)
	m.update(func(c *machine, now time.Time) {
		for _, member := range c.members {
			if member.Version == "" || member.ID == 0 || c.leader == 0 {
				member.statusWanted = now
			}
		}
	})
}

// Snapshot returns the present state, with fresh latencies and revisions.
func (m *Monitor) Snapshot() Snapshot {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.collect(time.Now())
	return m.machine.snapshot()
}

// Close ends all probes and waits for them.
func (m *Monitor) Close() {
	m.mu.Lock()
	m.cancel()
	m.timer.Stop()
	m.mu.Unlock()
	m.work.Wait()
}

// spawn runs f on a goroutine that Close waits for, unless that has begun.
func (m *Monitor) spawn(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ctx.Err() == nil {
		m.work.Go(f)
	}
}

func (m *Monitor) tick() {
	m.mu.Lock()
	due := m.machine.wake
	m.mu.Unlock()
	if !due.IsZero() {
		m.cluster.Load.TimerRan(due)
	}
	m.review()
}

func (m *Monitor) review() { m.update(func(*machine, time.Time) {}) }

// update feeds the machine one piece of evidence and acts on the result.
func (m *Monitor) update(feed func(c *machine, now time.Time)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	m.collect(now)
	feed(m.machine, now)
	m.deferred = false
	if m.ctx.Err() != nil {
		return
	}
	for {
		if m.started {
			for _, o := range m.machine.advance(now) {
				m.carryOut(now, o)
			}
		}
		if missedProof := m.publish(); !missedProof {
			break
		}
		m.collect(now)
	}
	m.timer.Stop()
	if !m.machine.wake.IsZero() {
		m.timer.Reset(m.machine.wake.Sub(now))
	}
}

// updateSoon is for news that no call waits on. An update visits every endpoint, so with a
// long list of them, one for each would take quadratic time.
func (m *Monitor) updateSoon(feed func(c *machine, now time.Time)) {
	const longList = 16
	m.mu.Lock()
	if len(m.endpoints) < longList || m.ctx.Err() != nil {
		m.mu.Unlock()
		m.update(feed)
		return
	}
	defer m.mu.Unlock()
	now := time.Now()
	feed(m.machine, now)
	if wake := m.machine.wake; !m.deferred && (wake.IsZero() || wake.Sub(now) > timing.Coalesce) {
		m.deferred = true
		m.timer.Reset(timing.Coalesce)
	}
}

func (m *Monitor) collect(now time.Time) {
	load := &m.cluster.Load
	if queueing := load.Queueing(); queueing >= m.queueing.At(now, timing.LoadHalfLife) {
		m.queueing = backoff.Decaying{Value: queueing, Set: now}
	}
	m.machine.queueing, m.machine.lagging = m.queueing.At(now, timing.LoadHalfLife), load.Lagging(now)
	m.machine.sawRevision(now, m.cluster.Revision())
	for _, e := range m.endpoints {
		e.collect()
	}
}

// publish reports whether a proof has come in meanwhile that changes a verdict.
func (m *Monitor) publish() (missedProof bool) {
	lastDoubt := m.machine.lastDoubt()
	m.cluster.AwaitRevision(m.machine.awaitedRevision(time.Now()))
	for member, e := range m.endpoints {
		v := evidence.Verdict{MemberID: member.ID, ClusterID: member.ClusterID, Proxy: member.Proxy, Healthy: member.State == Healthy, Avoided: member.avoided()}
		if m.started {
			v.AwaitedSince, v.Awaiting = m.machine.awaits(member, lastDoubt)
		}
		missedProof = e.evidence.Publish(v, member.proven) || missedProof
		if !v.Healthy || !member.proven.Before(member.wanted) {
			e.evidence.WakeWaiters()
		}
	}
	if next := m.machine.snapshot(); !sameVerdicts(m.published, next) {
		m.cluster.Publish(next.ClusterID, next.Term)
		if next.ClusterID != m.published.ClusterID && m.machine.cluster.moved {
			m.cluster.ForgetRevision()
		}
		m.published = next
		m.stalled.Store(next.Quorum >= Stalled)
		m.onChange(next.Clone())
	}
	return missedProof
}

// sameVerdicts ignores the figures that move with every call.
func sameVerdicts(a, b Snapshot) bool {
	sameLeader := a.ClusterID == b.ClusterID && a.Leader == b.Leader && a.Term == b.Term
	sameQuorum := a.Quorum == b.Quorum && a.Leaderless == b.Leaderless && a.Writer == b.Writer
	return sameLeader && sameQuorum && slices.EqualFunc(a.Members, b.Members, func(x, y Member) bool {
		x.Latency, x.Revision = y.Latency, y.Revision
		return x == y
	})
}
