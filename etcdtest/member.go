package etcdtest

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"google.golang.org/grpc"
)

// A Member is one etcd server. It keeps its addresses and data across restarts.
type Member struct {
	// Name is the member's etcd name: m1, m2 and so on.
	Name string

	cluster *Cluster
	id      atomic.Uint64
	conn    *grpc.ClientConn // bypasses clientRelay

	clientPort, peerPort, metricsPort port // where etcd listens
	clientRelayPort, peerRelayPort    port
	clientRelay                       *relay // carries connections from clients
	peerRelay                         *relay // carries connections that this member makes
	requests, replies                 *link  // of clientRelay

	mu         sync.Mutex // guards the fields below; taken before Cluster.mu
	process    *process   // the latest run
	down       bool       // ended on purpose
	wiped      bool       // forms a cluster of its own
	removed    bool       // may not run again
	endStutter func()     // nil unless stuttering
}

func (c *Cluster) newMember() (m *Member, err error) {
	m = &Member{Name: fmt.Sprint("m", c.named.Add(1)), cluster: c, requests: newLink(), replies: newLink(), down: true}
	if err := c.claimPorts(&m.clientPort, &m.peerPort, &m.metricsPort, &m.clientRelayPort, &m.peerRelayPort); err != nil {
		return nil, err
	}
	if c.ca != nil {
		if err := m.certify(); err != nil {
			return nil, err
		}
	}
	if m.conn, err = c.dial(m.clientPort); err != nil {
		return nil, err
	}
	m.clientRelay = newRelay(m.clientRelayPort.addr(), func(conn net.Conn) (route, error) {
		return route{target: m.clientPort.addr(), source: conn, requests: m.requests, replies: m.replies}, nil
	})
	m.peerRelay = newRelay(m.peerRelayPort.addr(), func(conn net.Conn) (route, error) {
		return c.peers.route(m, conn)
	})
	c.peers.join(m)
	c.onClose(m.remove)
	return m, m.peerRelay.listen()
}

func (m *Member) remove() {
	m.mu.Lock()
	m.removed = true
	m.mu.Unlock()
	_ = m.Kill()
	m.conn.Close()
	m.clientRelay.close()
	m.peerRelay.close()
}

// String returns the member's name.
func (m *Member) String() string { return m.Name }

// ID returns the member's etcd ID.
func (m *Member) ID() uint64 { return m.id.Load() }

// Endpoint returns the URL of the member's client relay, which is also the
// client URL that it advertises.
func (m *Member) Endpoint() string { return m.cluster.clientURL(m.clientRelayPort) }

// DirectEndpoint returns the URL that etcd itself listens on. Faults of the
// client link do not affect it.
func (m *Member) DirectEndpoint() string { return m.cluster.clientURL(m.clientPort) }

func (c *Cluster) clientURL(p port) string {
	if c.ca != nil {
		return "https://" + p.addr()
	}
	return "http://" + p.addr()
}

func (m *Member) peerURL() string { return fmt.Sprintf("http://%s:%d", peerHost, m.peerPort.number) }

// Running tells whether the member has a process, frozen or not.
func (m *Member) Running() bool {
	p, down := m.current()
	return !down && p.alive()
}

func (m *Member) current() (p *process, down bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.process, m.down
}

// flags uses only what etcd 3.4 to 3.7 have in common.
func (m *Member) flags(clusterState string) []string {
	c := m.cluster
	initial := c.describeMembers(func(m *Member) string { return m.Name + "=" + m.peerURL() })
	if m.wiped {
		initial = []string{m.Name + "=" + m.peerURL()}
	}
	flags := []string{
		"--name=" + m.Name,
		"--data-dir=" + m.dataDir(),
		"--listen-client-urls=" + m.DirectEndpoint(),
		"--advertise-client-urls=" + m.Endpoint(),
		"--listen-peer-urls=http://" + m.peerPort.addr(),
		"--initial-advertise-peer-urls=" + m.peerURL(),
		"--listen-metrics-urls=http://" + m.metricsPort.addr(),
		"--initial-cluster=" + strings.Join(initial, ","),
		"--initial-cluster-state=" + clusterState,
		fmt.Sprintf("--initial-cluster-token=%s-%d", filepath.Base(c.workspace.dir), c.generation.Load()),
		"--logger=zap",
		"--strict-reconfig-check=false", // or membership is fixed for the first 5 s
		"--bcrypt-cost=4",
	}
	if c.etcd.canSkipFsync {
		flags = append(flags, "--unsafe-no-fsync")
	}
	if c.cfg.JWT > 0 {
		flags = append(flags, fmt.Sprintf("--auth-token=jwt,sign-method=HS256,priv-key=%s,ttl=%v", c.jwtKeyFile(), c.cfg.JWT))
	}
	return slices.Concat(flags, m.tlsFlags(), c.cfg.Flags)
}

// launch starts the process. etcd ignores clusterState once it has data.
func (m *Member) launch(clusterState string, flags ...string) error {
	env := []string{"HTTP_PROXY=socks5://" + m.peerRelayPort.addr()}
	if extra := m.cluster.cfg.Env; extra != nil {
		env = append(env, extra(m.Name)...)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.removed {
		return fmt.Errorf("%s has left the cluster", m)
	}
	if !m.down {
		return fmt.Errorf("%s is already running", m)
	}
	p, err := m.cluster.startProcess(m.Name, slices.Concat(flags, m.flags(clusterState)), env...)
	if err != nil {
		return fmt.Errorf("start %s: %w", m, err)
	}
	m.process, m.down = p, false
	return nil
}

// openEndpoint opens the client relay as soon as etcd listens behind it.
func (m *Member) openEndpoint(ctx context.Context) error {
	p, _ := m.current()
	return poll(ctx, "start "+m.Name, func(ctx context.Context) error {
		if err := p.listening(ctx, m.clientPort); err != nil {
			return err
		}
		return m.clientRelay.listen()
	})
}

// awaitPeerPort waits until the member answers its peers.
func (m *Member) awaitPeerPort(ctx context.Context) error {
	p, _ := m.current()
	return poll(ctx, "start "+m.Name, func(ctx context.Context) error {
		if !p.alive() {
			return p.exitError()
		}
		_, _, err := get(ctx, m.peerPort, "/members")
		return err
	})
}

// Kill ends the process with SIGKILL, if there is one. From then on the
// member's endpoint refuses connections.
func (m *Member) Kill() error {
	if p := m.takeDown(); p != nil {
		p.kill()
	}
	return nil
}

// Stop ends the process with SIGTERM and waits for it, which takes etcd 7 s or
// more if clients keep streams open. If ctx ends first, the process is killed.
func (m *Member) Stop(ctx context.Context) error {
	p := m.takeDown()
	if p == nil {
		return nil
	}
	defer p.kill()
	// These fail only if the process has ended.
	_ = p.Signal(syscall.SIGTERM)
	_ = p.thaw()
	ctx, cancel := context.WithTimeout(ctx, waitLimit)
	defer cancel()
	select {
	case <-p.exited:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("stop %s: %w", m, ctx.Err())
	}
}

func (m *Member) takeDown() *process {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stopStuttering()
	m.clientRelay.refuse()
	m.down = true
	return m.process
}

// Restart kills the process, if there is one, and starts another on the same
// data. It returns once the endpoint accepts connections, without waiting for
// quorum. Network faults stay in force.
func (m *Member) Restart(ctx context.Context) error {
	_ = m.Kill()
	if err := m.launch("existing"); err != nil {
		return err
	}
	return m.openEndpoint(ctx)
}
