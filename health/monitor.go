package health

import (
	"context"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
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
	load     load

	// mu guards the fields below, and orders the calls of onChange.
	mu        sync.Mutex
	machine   *machine
	endpoints map[*member]*Endpoint
	started   bool
	// deferred is set while the timer owes an update to [Monitor.updateSoon].
	deferred bool
	timer    *time.Timer
	// queueing is the recent peak of the load's. A member can still be applying a burst that is over.
	queueing fading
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
	m.load.bulkCost.Store(int64(firstBulkCost))
	m.timer = time.AfterFunc(time.Hour, m.tick)
	m.timer.Stop()
	return m
}

// EndpointConfig describes an endpoint to [Monitor.Add].
type EndpointConfig struct {
	Address string
	Dialer  Dialer
	// Hearsay marks an endpoint that the user did not give. It has no say in which
	// cluster is served until it has been healthy once.
	Hearsay bool
}

// Add starts to track an endpoint.
func (m *Monitor) Add(cfg EndpointConfig) *Endpoint {
	e := &Endpoint{monitor: m, dialer: cfg.Dialer}
	e.awaited.Store(notAwaited)
	m.updateSoon(func(time.Time) {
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
	m.collect(time.Now())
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

// spawn runs f on a goroutine that Close waits for, unless that has begun.
func (m *Monitor) spawn(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ctx.Err() == nil {
		m.work.Go(f)
	}
}

func (m *Monitor) servesCluster(id uint64) bool {
	served := m.current.Load().ClusterID
	return id == 0 || served == 0 || id == served
}

// serves reports whether a header is from the served cluster, and then notes its revision.
func (m *Monitor) serves(h *pb.ResponseHeader) bool {
	if !m.servesCluster(h.GetClusterId()) {
		return false
	}
	if h.GetClusterId() != 0 { // etcd's proxy makes up headers without one
		storeMax(&m.revision, h.GetRevision())
	}
	return true
}

func (m *Monitor) tick() {
	m.mu.Lock()
	due := m.machine.wake
	m.mu.Unlock()
	if !due.IsZero() {
		m.woke(due)
	}
	m.update(func(time.Time) {})
}

// woke measures how far the client is behind. A timer's goroutine runs ahead of the others,
// so it first lets those run, among which are the readers of the connections.
func (m *Monitor) woke(due time.Time) {
	runtime.Gosched()
	now := time.Now()
	m.load.late(now, now.Sub(due))
}

// update feeds the machine one piece of evidence and acts on the result.
func (m *Monitor) update(feed func(now time.Time)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	m.collect(now)
	feed(now)
	m.deferred = false
	if m.ctx.Err() != nil {
		return
	}
	// A proof that came while awaited was being lowered has set off no update of its own.
	for again := true; again; again = m.missedProof() {
		m.collect(now)
		if m.started {
			for _, o := range m.machine.advance(now) {
				m.carryOut(now, o)
			}
		}
		m.publish()
	}
	if m.timer.Stop(); !m.machine.wake.IsZero() {
		m.timer.Reset(m.machine.wake.Sub(now))
	}
}

// updateSoon is for news that no call waits on. An update visits every endpoint, so with a
// long list of them, one for each would take quadratic time.
func (m *Monitor) updateSoon(feed func(now time.Time)) {
	const longList, delay = 16, 10 * time.Millisecond
	m.mu.Lock()
	if len(m.endpoints) < longList || m.ctx.Err() != nil {
		m.mu.Unlock()
		m.update(feed)
		return
	}
	defer m.mu.Unlock()
	now := time.Now()
	feed(now)
	if wake := m.machine.wake; !m.deferred && (wake.IsZero() || wake.Sub(now) > delay) {
		m.deferred = true
		m.timer.Reset(delay)
	}
}

func (m *Monitor) missedProof() bool {
	for member, e := range m.endpoints {
		if awaited := e.awaited.Load(); awaited != notAwaited && !member.proven.After(m.epoch.Add(time.Duration(awaited-1))) && e.proven.Load() > awaited {
			return true
		}
	}
	return false
}

// collect brings in what calls and connections have recorded without the lock.
func (m *Monitor) collect(now time.Time) {
	if queueing := m.load.queueing(); queueing >= m.queueing.at(now) {
		m.queueing = fading{queueing, now}
	}
	m.machine.queueing, m.machine.lagging = m.queueing.at(now), m.load.lagging(now)
	for member, e := range m.endpoints {
		member.proven = latest(member.proven, e.proven.load(m.epoch))
		member.readProven = latest(member.readProven, e.readProven.load(m.epoch))
		member.wanted = latest(member.wanted, e.wanted.load(m.epoch))
		member.answered = latest(member.answered, member.proven)
		member.Latency, member.patience = e.Latency(), e.Patience(SmallRead)
		member.Revision = max(member.Revision, e.revision.Swap(0))
		if e.link != nil {
			member.flow = e.link.flow()
		}
	}
}

func (m *Monitor) carryOut(now time.Time, o order) {
	e := m.endpoints[o.member]
	switch o.action {
	case redial:
		silentFor := notDead
		if o.member.State == Unreachable {
			silentFor = 0
		}
		e.dropLink(now, silentFor)
		m.work.Go(e.dialer.Redial)
	case dialBeside:
		m.work.Go(e.dialer.DialBeside)
	case dropSpares:
		m.work.Go(e.dialer.DropSpares)
	default:
		m.probe(now, e, o)
	}
}

func (m *Monitor) probe(now time.Time, e *Endpoint, o order) {
	link, member := e.link, o.member
	track := member.track(o.action)
	track.left, track.queued = link.mark(now), true
	left := func(at mark) {
		m.mu.Lock()
		if e.link == link && track.sent.Equal(now) {
			track.left, track.queued = at, false
		}
		m.mu.Unlock()
		if at.at.Sub(now) > overdueFloor/2 { // the wake-up that was to time it may have passed
			m.update(func(time.Time) {})
		}
	}
	send := func() report { return m.prober.send(link.ctx, link.conn, link, o, left) }
	if m.group != nil && o.action == probeRead && m.machine.routine(member) {
		alone, key := send, groupKey{member.Endpoint, member.ClusterID, member.ID}
		track.shared, track.queued = true, false
		own, patience := !now.Before(e.ownProbeDue), m.machine.probePatience(member)
		send = func() report { return m.group.read(link.ctx, key, own, patience, alone) }
	}
	m.work.Go(func() {
		r := send()
		m.update(func(done time.Time) {
			// Of a probe that another has superseded, only a success is news.
			if e.link == link && (track.inFlight && track.sent.Equal(now) || r.answer == success) {
				m.conclude(done, e, o.action, r)
			}
		})
	})
}

func (m *Monitor) conclude(now time.Time, e *Endpoint, a action, r report) {
	took, timed := now.Sub(r.sent), r.answer == success && !r.borrowed && !e.member.State.Out()
	switch {
	case a == probeStatus && timed:
		e.latency[SmallRead].guess(took)
	case a == probeRead && timed:
		e.latency[SmallRead].observe(took, e.Patience(SmallRead))
	}
	if a == probeRead && r.answer == success {
		e.proven.raise(m.epoch, r.sent)
		e.readProven.raise(m.epoch, r.sent)
		if !r.borrowed {
			e.ownProbeDue = now.Add(ownProbeInterval/2 + rand.N(ownProbeInterval)) // not all in step
		}
	}
	m.machine.probeDone(now, e.member, a, r)
}

func (m *Monitor) publish() {
	question := m.machine.question()
	for member, e := range m.endpoints {
		e.memberID.Store(member.ID)
		e.clusterID.Store(member.ClusterID)
		e.proxy.Store(member.Proxy)
		e.healthy.Store(member.State == Healthy)
		if avoided := member.avoided(); avoided != nil {
			e.avoided.Store(new(avoided))
		} else {
			e.avoided.Store(nil)
		}
		awaited := int64(notAwaited)
		if since, ok := m.machine.awaits(member, question); ok && m.started {
			awaited = max(int64(since.Sub(m.epoch)), 0)
		}
		e.awaited.Store(awaited)
		if member.State != Healthy || !member.proven.Before(member.wanted) {
			e.release()
		}
	}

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
