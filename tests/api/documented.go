// Package api holds the library to its documented names and to its layers.
package api

import (
	"context"
	"fmt"
	"iter"
	"net"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	grpckeepalive "google.golang.org/grpc/keepalive"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/keepalive"
	"github.com/outrigger/outrigger/lock"
	"github.com/outrigger/outrigger/metrics"
	"github.com/outrigger/outrigger/resolver"
	"github.com/outrigger/outrigger/retry"
)

// This file is a program that uses every name which the README, the manual and the examples
// show, with its type. An edit that is not an addition breaks users.

func is[T any](...T) {}

func _() {
	is[func(clientv3.Config, ...client.Option) (*clientv3.Client, error)](client.New)
	is[func(clientv3.Config, ...client.Option) (clientv3.Config, error)](client.Configure)
	is[func(clientv3.Config, ...client.Option) (*grpc.ClientConn, error)](client.Dial)
	is[func(*clientv3.Client) health.Snapshot](client.Health)
	is[func(context.Context, *clientv3.Client) error](client.WaitReady)
	is[client.Option](
		client.WithWaitForever(), client.WithMonotonicReads(), client.WithReadBatching(), client.WithoutReadBatching(), client.WithWriteBatching(),
		client.WithExactlyOnceWrites(""),
		client.WithPolicy(balancer.Policy(nil)), client.WithClusterID(uint64(0)), client.WithDNS(&net.Resolver{}, time.Second),
		client.WithTLSFiles("", "", ""), client.WithSharedHealth(&health.Group{}),
		client.WithHooks(client.Hooks{StateChanged: func(health.Snapshot) {}, Event: func(retry.Event) {}, EventsDropped: func(int) {}}),
		metrics.NewCollector().Option(),
	)
	is[prometheus.Collector](metrics.NewCollector())
}

func _(s health.Snapshot, m health.Member) {
	is[[]health.Member](s.Members)
	is[uint64](s.ClusterID, s.Leader, s.Term, m.ID)
	is[string](m.Endpoint, m.Reason)
	is[health.Quorum](s.Quorum, health.InDoubt, health.Proven, health.Stalled, health.Lost)
	is[health.Role](m.Role, health.RoleUnknown, health.RoleFollower, health.RoleLeader, health.RoleLearner)
	is[health.State](m.State, health.Connecting, health.Healthy, health.Suspect, health.Standby, health.Unreachable,
		health.Silent, health.Partitioned, health.Slow, health.Learner, health.Foreign)
	is[fmt.Stringer](s, s.Quorum, m.Role, m.State, retry.Applied)
}

func _(p balancer.Policy, call balancer.Call, c balancer.Candidate) {
	is[func(balancer.Call, []balancer.Candidate) int](p.Pick)
	is[func() balancer.Policy](balancer.Default, balancer.RoundRobin, balancer.LeaderOnly, balancer.LeastLatency, balancer.Pinned)
	is[balancer.Need](call.Need, balancer.Read, balancer.LocalRead, balancer.Write, balancer.Stream)
	is[uint64](call.Turn, c.ID)
	is[string](c.Endpoint, balancer.Name, resolver.Scheme)
	is[bool](c.Writer)
	is[time.Duration](c.Latency())
	is[int](c.InFlight())
	is[grpc.DialOption](balancer.FastReconnect())
}

func _(r retry.Record, e retry.Event) {
	is[grpc.UnaryClientInterceptor](retry.UnaryClientInterceptor(retry.Config{}))
	is[grpc.StreamClientInterceptor](keepalive.StreamClientInterceptor(retry.Config{}), keepalive.StreamClientInterceptor(retry.Config{}, keepalive.ForClientv3()))
	is[grpckeepalive.ClientParameters](keepalive.Pings())
	is[error](keepalive.ErrHistoryRewound, keepalive.ErrClusterChanged, e.Err)
	is[func(error) retry.Outcome](retry.OutcomeOf)
	is[func(context.Context) (context.Context, *retry.Recorder)](retry.WithRecorder)
	is[retry.Record](new(retry.Recorder).Last())
	is[retry.Outcome](r.Outcome, retry.Applied, retry.NotApplied, retry.Unknown)
	is[[]retry.Attempt](r.Attempts)
	is[health.Snapshot](r.Cluster)
	is[retry.EventKind](e.Kind, retry.CallEnded, retry.AttemptEnded, retry.Hedged, retry.WriteHeld, retry.OutcomeUnknown, retry.StreamMoved)
}

func _(s *lock.Session, h *lock.Held, l lock.Leadership, q *lock.Quorum, qh *lock.QuorumHeld, leader lock.Leader) {
	is[func(*clientv3.Client, time.Duration) (*lock.Session, error)](lock.NewSession)
	is[func(context.Context, string) (*lock.Held, error)](s.Lock, s.TryLock)
	is[func(context.Context, string, string) (lock.Leadership, error)](s.Campaign)
	is[func(context.Context) error](s.Close, h.Release, l.Resign, qh.Extend, qh.Release)
	is[func(context.Context, string) error](l.Proclaim)
	is[func(context.Context, ...clientv3.Op) (*clientv3.TxnResponse, error)](h.Txn)
	is[func(context.Context, *clientv3.Client, string) iter.Seq2[lock.Leader, error]](lock.Observe)
	is[func([]*clientv3.Client, lock.QuorumConfig) (*lock.Quorum, error)](lock.NewQuorum)
	is[func(context.Context, string) (*lock.QuorumHeld, error)](q.Lock, q.TryLock)
	is[func(lock.Token, func() error) error](new(lock.Fence).Do)
	is[lock.QuorumConfig](lock.QuorumConfig{TTL: time.Second, StepTimeout: time.Second, MaxExtensions: 1})
	is[lock.Token](h.Token(), qh.Token(), leader.Token)
	is[context.Context](h.Context(), qh.Context())
	is[clientv3.Cmp](h.Guard())
	is[string](h.Key(), leader.Key, leader.Value)
	is[error](lock.ErrLocked, lock.ErrLost, lock.ErrExpired, lock.ErrReleased, lock.ErrClosed, lock.ErrStaleToken,
		lock.ErrNoMajority, lock.ErrSameCluster, lock.ErrExtensionLimit)
}
