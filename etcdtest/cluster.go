package etcdtest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

// Config describes a cluster. The zero value is three plaintext members.
type Config struct {
	// Size is the number of members; 3 if zero.
	Size int
	// TLS serves clients over TLS, with one CA and a certificate per member.
	TLS bool
	// ClientCertAuth makes members demand a client certificate. It implies TLS.
	ClientCertAuth bool
	// JWT, if set, makes auth tokens JWTs that last this long, in place of simple tokens.
	JWT time.Duration
	// Flags go last on each member's command line, so they override defaults.
	Flags []string
}

// A Cluster is a set of running members. Its methods are safe for concurrent
// use, except that Close must come last. Those that wait give up when their
// context ends, or after a minute.
type Cluster struct {
	cfg        Config
	launcher   *launcher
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

// Start starts a cluster and waits until every member serves. The context
// bounds only the start; the cluster runs until Close.
func Start(ctx context.Context, cfg Config) (*Cluster, error) {
	cfg.Size = cmp.Or(cfg.Size, 3)
	if cfg.Size < 0 {
		return nil, fmt.Errorf("start cluster: size %d is negative", cfg.Size)
	}
	for try := 1; ; try++ {
		launcher, err := newLauncher()
		if err != nil {
			return nil, fmt.Errorf("start cluster: %w", err)
		}
		c := &Cluster{cfg: cfg, launcher: launcher, peers: newPeerNetwork()}
		if err = c.boot(ctx); err == nil {
			return c, nil
		}
		c.Close()
		// Port claims bind other clusters, but not other programs.
		if try == 3 || !strings.Contains(err.Error(), syscall.EADDRINUSE.Error()) {
			return nil, fmt.Errorf("start cluster: %w", err)
		}
	}
}

func (c *Cluster) boot(ctx context.Context) (err error) {
	if c.cfg.TLS || c.cfg.ClientCertAuth {
		if c.ca, err = newAuthority(c.launcher.dir); err != nil {
			return err
		}
	}
	if c.cfg.JWT > 0 {
		if err := os.WriteFile(c.jwtKeyFile(), []byte(rand.Text()), 0o600); err != nil {
			return err
		}
	}
	members := make([]*Member, c.cfg.Size)
	for i := range members {
		if members[i], err = c.newMember(); err != nil {
			return err
		}
	}
	c.members = members
	if err := c.launchAll(ctx); err != nil {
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

// launchAll starts every member, and waits until all serve.
func (c *Cluster) launchAll(ctx context.Context) error {
	members := c.Members()
	for _, m := range members {
		if err := m.launch("new"); err != nil {
			return err
		}
	}
	for _, m := range members {
		if err := m.openEndpoint(ctx); err != nil {
			return err
		}
	}
	return c.WaitHealthy(ctx)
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
	return c.launcher.close()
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
