package client

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/keepalive"
	"github.com/outrigger/outrigger/retry"
)

// Option changes a default. None is needed for safety or for failover.
type Option func(*settings) error

// settings is the configuration of each layer.
type settings struct {
	pool    pool.Config
	policy  balancer.Policy
	retry   retry.Config
	streams []keepalive.Option
	hooks   []Hooks
	tls     credentials.TransportCredentials
	// dialDefaults go before the caller's dial options.
	dialDefaults []grpc.DialOption
}

// WithWaitForever makes a unary call with no deadline wait for a usable member as
// long as it takes, as clientv3 does. By default it gives up after 30 s.
func WithWaitForever() Option {
	return func(s *settings) error {
		s.retry.GiveUpAfter = -1
		return nil
	}
}

// WithPolicy sets how calls are spread over the healthy members. See [balancer.Default]
// and the policies beside it.
func WithPolicy(p balancer.Policy) Option {
	return func(s *settings) error {
		s.policy = p
		if p == nil {
			return errors.New("WithPolicy: the policy is nil")
		}
		return nil
	}
}

// WithMonotonicReads keeps serializable reads from going back behind any revision that
// this client has seen, its own writes included. A stale answer costs a second request.
func WithMonotonicReads() Option {
	return func(s *settings) error {
		s.retry.MonotonicReads = true
		return nil
	}
}

// WithClusterID serves only the cluster with the given ID. By default the client follows
// the majority of its endpoints, even to a new ID, as after a restore.
func WithClusterID(id uint64) Option {
	return func(s *settings) error {
		s.pool.Monitor.ClusterID = id
		if id == 0 {
			return errors.New("WithClusterID: no cluster has the ID 0")
		}
		return nil
	}
}

// WithDNS sets who answers lookups of names and SRV records, and how often they are
// repeated. Nil and 0 keep the defaults: the system's resolver, and 30 s.
func WithDNS(dns *net.Resolver, refresh time.Duration) Option {
	return func(s *settings) error {
		if refresh != 0 && refresh < timing.MinDNSRefresh {
			return fmt.Errorf("WithDNS: a refresh every %v is more often than once a second", refresh)
		}
		s.pool.Lookup.DNS, s.pool.Lookup.Refresh = dns, refresh
		return nil
	}
}

// WithExactlyOnceWrites lets each Put, Delete and Txn survive a lost reply: it is sent
// again, applied once, and answered with its true reply. To know what ran, the client
// stores one small receipt per concurrent write under prefix, which it must be allowed
// to read and write.
func WithExactlyOnceWrites(prefix string) Option {
	return func(s *settings) error {
		s.retry.ReceiptPrefix = strings.TrimSpace(prefix)
		if strings.Trim(s.retry.ReceiptPrefix, "/") == "" {
			return fmt.Errorf("WithExactlyOnceWrites: the prefix %q names no place for the receipts", prefix)
		}
		return nil
	}
}

// WithReadBatching lets reads that are waiting share a request, which multiplies throughput
// under many callers: small ones become one read-only Txn, and identical ones one read. A read
// never joins a request that has left, so it stays linearizable, and a lone one is never delayed.
//
// It is the default of [New] and [Dial] unless the Config has DialOptions, since those can read a
// call's context. A shared request carries no caller's context values; a read whose values are
// looked at below the client goes alone.
func WithReadBatching() Option {
	return func(s *settings) error {
		s.retry.BatchReads = true
		return nil
	}
}

// WithoutReadBatching sends each read in a request of its own.
func WithoutReadBatching() Option {
	return func(s *settings) error {
		s.retry.BatchReads = false
		return nil
	}
}

// WithWriteBatching sends Puts, or Deletes, of distinct keys that are waiting together as one
// Txn. They then share a revision. Each caller keeps its own deadline, error and outcome, and a
// batch whose outcome is unknown is neither sent again nor split.
func WithWriteBatching() Option {
	return func(s *settings) error {
		s.retry.BatchWrites = true
		return nil
	}
}

// WithSharedHealth lets the clients that are given the same group share the probes which
// they send for the sake of their watches. It is for processes with hundreds of clients.
func WithSharedHealth(group *health.Group) Option {
	return func(s *settings) error {
		s.pool.Group = group
		if group == nil {
			return errors.New("WithSharedHealth: the group is nil")
		}
		return nil
	}
}
