package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Freeze stops the process with SIGSTOP. Its kernel keeps accepting
// connections and acknowledging data.
func (m *Member) Freeze() error { return m.withProcess("freeze", (*process).freeze) }

// Thaw ends a freeze or a stutter.
func (m *Member) Thaw() error { return m.withProcess("thaw", (*process).thaw) }

// Stutter freezes and thaws the process in turn, like one starved of CPU,
// until Thaw or Heal. It starts frozen.
func (m *Member) Stutter(stopped, running time.Duration) error {
	if stopped <= 0 || running <= 0 {
		return fmt.Errorf("stutter %s: periods %v and %v must be positive", m, stopped, running)
	}
	return m.withProcess("stutter", func(p *process) error {
		if err := p.freeze(); err != nil {
			return err
		}
		stop, done := make(chan struct{}), make(chan struct{})
		m.endStutter = func() { close(stop); <-done }
		after := func(d time.Duration, act func() error) bool {
			select {
			case <-time.After(d):
				return act() == nil
			case <-stop:
				return false
			}
		}
		go func() {
			defer close(done)
			for after(stopped, p.thaw) && after(running, p.freeze) {
			}
		}()
		return nil
	})
}

var errNotRunning = errors.New("not running")

// withProcess ends any stutter, then calls act with m.mu held.
func (m *Member) withProcess(verb string, act func(*process) error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stopStuttering()
	err := errNotRunning
	if !m.down && m.process.alive() {
		err = act(m.process)
	}
	if err != nil {
		return fmt.Errorf("%s %s: %w", verb, m, err)
	}
	return nil
}

func (m *Member) stopStuttering() {
	if m.endStutter != nil {
		m.endStutter()
		m.endStutter = nil
	}
}

// Isolate silently cuts the member off from its peers. Clients still reach it.
func (m *Member) Isolate() { m.cluster.peers.cut(direction{to: m}, direction{from: m}) }

// IsolateInbound cuts one direction: the member's raft messages reach its peers, and
// theirs do not reach it.
func (m *Member) IsolateInbound() { m.cluster.peers.cut(direction{to: m}) }

// IsolateOutbound cuts the other: its peers' raft messages reach the member,
// and its own do not reach them.
func (m *Member) IsolateOutbound() { m.cluster.peers.cut(direction{from: m}) }

// Partition silently cuts the peer links between each member of a and each
// member of b. A member in neither group keeps its links to both.
func (c *Cluster) Partition(a, b []*Member) {
	var cuts []direction
	for _, x := range a {
		for _, y := range b {
			cuts = append(cuts, direction{x, y}, direction{y, x})
		}
	}
	c.peers.cut(cuts...)
}

// Blackhole silences the client link: sockets stay open, new connections are
// accepted, and nothing passes. As with TCP over a lossy path, what was sent
// arrives after Heal, unless the connection was closed first.
func (m *Member) Blackhole() {
	m.requests.hold(true)
	m.replies.hold(true)
}

// DropReplies lets client requests through and withholds the replies. To lose
// them for good, call ResetConnections before Heal.
func (m *Member) DropReplies() { m.replies.hold(true) }

// ResetConnections aborts every connection to the member's endpoint. They are
// closed when it returns.
func (m *Member) ResetConnections() { m.clientRelay.reset() }

// Delay adds latency to each direction of the client link, without limiting
// its throughput. Zero removes it.
func (m *Member) Delay(oneWay time.Duration) {
	m.requests.delay(oneWay)
	m.replies.delay(oneWay)
}

// LimitBandwidth gives each direction of the client link a rate, in bits a second, that all
// connections share. Each may have queue bytes waiting for it. Zero removes the limit.
func (m *Member) LimitBandwidth(bitsPerSecond, queue int) {
	m.changeLink(func(s *linkSettings) { s.rate, s.queue = bitsPerSecond/8, queue })
}

// LosePackets loses a fraction of the client link's packets each way. As with TCP, each comes
// again 200 ms later, and holds up those behind it.
func (m *Member) LosePackets(fraction float64) {
	m.changeLink(func(s *linkSettings) { s.loss = fraction })
}

func (m *Member) changeLink(edit func(*linkSettings)) {
	m.requests.change(edit)
	m.replies.change(edit)
}

// DelayPeer adds latency to each direction of the link between two members. Zero removes it.
func (m *Member) DelayPeer(peer *Member, oneWay time.Duration) {
	m.cluster.peers.delay(m, peer, oneWay)
}

// HealBySnapshot ends an isolation, and loses what the peers had sent meanwhile. If their
// logs have moved on, as they soon do with [ShortLog], the member then needs a snapshot.
func (m *Member) HealBySnapshot() error {
	for _, peer := range m.cluster.Members() {
		peer.peerRelay.reset()
	}
	return m.Heal()
}

// ShortLog returns flags by which etcd 3.6 and later keep only about 200 entries in their logs.
func ShortLog() []string { return []string{"--snapshot-count=100", "--snapshot-catchup-entries=100"} }

// Snapshots counts the snapshots that the member has received since it started.
func (m *Member) Snapshots(ctx context.Context) int {
	n, _ := m.Metric(ctx, "etcd_network_snapshot_receive_success") // exported from the first on
	return int(n)
}

// Heal undoes the member's faults, including its part in partitions. It does
// not restart a dead member; [Cluster.Heal] does.
func (m *Member) Heal() error {
	m.cluster.peers.heal(m)
	m.changeLink(func(s *linkSettings) { *s = linkSettings{replaced: s.replaced} })
	if err := m.Thaw(); !errors.Is(err, errNotRunning) {
		return err
	}
	return nil
}

// Heal undoes every fault, restarts the dead, and waits until all are healthy.
func (c *Cluster) Heal(ctx context.Context) error {
	var dead []*Member
	for _, m := range c.Members() {
		if err := m.Heal(); err != nil {
			return err
		}
		if !m.Running() {
			dead = append(dead, m)
		}
	}
	for _, m := range dead {
		if err := m.Restart(ctx); err != nil {
			return err
		}
	}
	return c.WaitHealthy(ctx)
}
