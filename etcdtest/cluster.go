package etcdtest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

// A Cluster is a set of running members. Its methods are safe for concurrent
// use, except that Close must come last. Those that wait give up when their
// context ends, or after a minute.
type Cluster struct {
	cfg        Config
	etcd       etcdBinary
	workspace  *workspace
	ca         *authority // nil without TLS
	peers      *peerNetwork
	admin      *clientv3.Client
	token      atomic.Pointer[string] // root's, once auth is on
	named      atomic.Int32           // members named so far
	generation atomic.Int32           // goes into the cluster ID

	mu       sync.Mutex // guards the fields below
	members  []*Member
	cleanups []func()
	closed   bool
}

// New starts a cluster that is closed when the test ends. It fails the test if it cannot.
func New(tb testing.TB, cfg Config) *Cluster {
	tb.Helper()
	c, err := Start(tb.Context(), cfg)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		if err := c.Close(); err != nil {
			tb.Error(err)
		}
	})
	return c
}

// Start starts a cluster and waits until every member serves. The context bounds only
// the start, which may have to [Build] etcd. The cluster runs until Close.
func Start(ctx context.Context, cfg Config) (c *Cluster, err error) {
	for range 3 {
		if c, err = start(ctx, cfg); err == nil {
			return c, nil
		}
		// Port claims bind other clusters, but not other programs.
		if !strings.Contains(err.Error(), syscall.EADDRINUSE.Error()) {
			break
		}
	}
	return nil, fmt.Errorf("start cluster: %w", err)
}

func start(ctx context.Context, cfg Config) (*Cluster, error) {
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	etcd, err := cfg.binary(ctx)
	if err != nil {
		return nil, err
	}
	w, err := newWorkspace(etcd.dataParent())
	if err != nil {
		return nil, err
	}
	c := &Cluster{cfg: cfg, etcd: etcd, workspace: w, peers: newPeerNetwork()}
	if err := c.boot(ctx); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *Cluster) boot(ctx context.Context) (err error) {
	if c.cfg.TLS || c.cfg.ClientCertAuth {
		if c.ca, err = newAuthority(c.workspace.dir); err != nil {
			return err
		}
	}
	if c.cfg.JWT > 0 {
		if err := os.WriteFile(c.jwtKeyFile(), []byte(rand.Text()), 0o600); err != nil {
			return err
		}
	}
	members := make([]*Member, cmp.Or(c.cfg.Size, 3))
	for i := range members {
		if members[i], err = c.newMember(); err != nil {
			return err
		}
	}
	c.members = members
	// Skipping ticks would come after the first election, and could cause a second.
	if err := c.launchAll(ctx, "--initial-election-tick-advance=false"); err != nil {
		return err
	}
	members[mathrand.IntN(len(members))].campaign(ctx)
	if err := c.WaitHealthy(ctx); err != nil {
		return err
	}
	if len(members) > 1 && !slices.ContainsFunc(members, func(m *Member) bool { return m.peerRelay.accepted.Load() > 0 }) {
		return errors.New("this etcd ignores HTTP_PROXY, so partitions would have no effect")
	}
	c.admin, err = clientv3.New(clientv3.Config{
		Endpoints: c.directEndpoints(),
		TLS:       c.adminTLS(),
		// Unused until EnableAuth, after which the same client logs in by itself.
		Username:    RootUser,
		Password:    RootPassword,
		DialTimeout: 20 * time.Second,
		DialOptions: []grpc.DialOption{reconnectQuickly()},
		Logger:      zap.NewNop(),
	})
	if err != nil {
		return err
	}
	c.onClose(func() { c.admin.Close() })
	return nil
}

// launchAll starts every member, and waits until all listen.
func (c *Cluster) launchAll(ctx context.Context, flags ...string) error {
	members := c.Members()
	for _, m := range members {
		// A new member asks its peers about itself before it answers them. Unless it is
		// refused, members that start together wait out a timeout for each other.
		m.peerRelay.refuse()
		if err := m.launch("new", flags...); err != nil {
			return err
		}
	}
	for _, m := range members {
		if err := m.awaitPeerPort(ctx); err != nil {
			return err
		}
	}
	for _, m := range members {
		if err := errors.Join(m.peerRelay.listen(), m.openEndpoint(ctx)); err != nil {
			return err
		}
	}
	return nil
}

// Close kills the members and removes their data. Further calls do nothing.
func (c *Cluster) Close() error {
	c.mu.Lock()
	cleanups, closed := c.cleanups, c.closed
	c.cleanups, c.closed = nil, true
	c.mu.Unlock()
	if closed {
		return nil
	}
	for _, cleanup := range slices.Backward(cleanups) {
		cleanup()
	}
	return c.workspace.close()
}

func (c *Cluster) onClose(cleanup func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cleanups = append(c.cleanups, cleanup)
}

func (c *Cluster) claimPorts(ports ...*port) (err error) {
	for _, p := range ports {
		if *p, err = claimPort(); err != nil {
			return err
		}
		c.onClose(p.release)
	}
	return nil
}

// Members returns the members, dead or alive, in the order they joined.
func (c *Cluster) Members() []*Member {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.members)
}

// Endpoints returns the [Member.Endpoint] of each member.
func (c *Cluster) Endpoints() []string { return c.describeMembers((*Member).Endpoint) }

func (c *Cluster) directEndpoints() []string { return c.describeMembers((*Member).DirectEndpoint) }

func (c *Cluster) describeMembers(describe func(*Member) string) []string {
	var texts []string
	for _, m := range c.Members() {
		texts = append(texts, describe(m))
	}
	return texts
}

// Admin returns a stock client, owned by the cluster, that bypasses the client
// relays and acts as root once auth is on. Being stock, it keeps calling
// members that are frozen or isolated.
func (c *Cluster) Admin() *clientv3.Client { return c.admin }
