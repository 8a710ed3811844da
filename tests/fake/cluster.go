// Package fake is an in-memory stand-in for an etcd cluster, for tests that run
// under testing/synctest. Its members are real gRPC servers over one shared store.
// There is no Raft: the test says who leads and what is broken.
package fake

import (
	"context"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

// ClusterID is the cluster that members answer for, unless told otherwise.
const ClusterID = 0xc1

// Config configures a [Cluster]. The zero value gives three members.
type Config struct {
	Members int
	// ServerOptions are added to those of each member's server.
	ServerOptions []grpc.ServerOption
	// Register adds services to each member's server before it starts.
	Register func(*Member, *grpc.Server)
}

// Cluster is a set of members named a, b, c and so on. At first, a leads.
type Cluster struct {
	Members []*Member
	Store   *Store

	// mu guards the fields below and the mutable fields of every member.
	mu     sync.Mutex
	leader *Member
	term   uint64
	// changed is closed and replaced whenever a fault or the leader changes.
	changed chan struct{}
}

// New starts a cluster that stops when the test ends.
func New(t testing.TB, cfg Config) *Cluster {
	if cfg.Members == 0 {
		cfg.Members = 3
	}
	c := &Cluster{Store: newStore(), term: 2, changed: make(chan struct{})}
	for i := range cfg.Members {
		m := newMember(c, i, cfg)
		t.Cleanup(m.stop)
		c.Members = append(c.Members, m)
	}
	c.leader = c.Members[0]
	return c
}

// ClientConfig returns a configuration that reaches every member and logs nothing.
func (c *Cluster) ClientConfig() clientv3.Config {
	cfg := clientv3.Config{Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithContextDialer(c.Dial)}}
	for _, m := range c.Members {
		cfg.Endpoints = append(cfg.Endpoints, m.Endpoint)
	}
	return cfg
}

// Dial connects to the member that the host names, on any port. Other hosts do not resolve.
func (c *Cluster) Dial(ctx context.Context, address string) (net.Conn, error) {
	host, _, _ := strings.Cut(address, ":")
	for _, m := range c.Members {
		if m.Name == host {
			return m.dial(ctx)
		}
	}
	return nil, fmt.Errorf("dial tcp: %w", &net.DNSError{Err: "no such host", Name: host, IsNotFound: true})
}

// Elect starts a new term under the given leader. With nil, there is no leader.
func (c *Cluster) Elect(leader *Member) {
	c.change(func() {
		if c.leader = leader; leader != nil {
			c.term++
		}
	})
}

// SetFaults replaces the faults of every member.
func (c *Cluster) SetFaults(f Fault) {
	for _, m := range c.Members {
		m.SetFaults(f)
	}
}

// SetHook replaces the hook of every member.
func (c *Cluster) SetHook(h Hook) {
	for _, m := range c.Members {
		m.SetHook(h)
	}
}

// Calls sums [Member.Calls] over the members.
func (c *Cluster) Calls(methods ...string) (n int) {
	for _, m := range c.Members {
		n += m.Calls(methods...)
	}
	return n
}

func (c *Cluster) change(edit func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	edit()
	close(c.changed)
	c.changed = make(chan struct{})
}

// await blocks until ready, which runs under mu, is true. It returns false if done closes first.
func (c *Cluster) await(done <-chan struct{}, ready func() bool) bool {
	for {
		c.mu.Lock()
		ok, changed := ready(), c.changed
		c.mu.Unlock()
		if ok {
			return true
		}
		select {
		case <-changed:
		case <-done:
			return false
		}
	}
}
