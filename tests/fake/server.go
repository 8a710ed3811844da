package fake

import (
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/test/bufconn"

	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/wait"
)

func newMember(c *Cluster, index int, cfg Config) *Member {
	name := string(rune('a' + index))
	m := &Member{
		Name: name, Endpoint: name + ":2379", ID: uint64(0xa + index),
		cluster: c, clusterID: ClusterID, listener: bufconn.Listen(64 << 10),
		calls: map[string]int{}, conns: map[*clientConn]struct{}{},
	}
	m.server = grpc.NewServer(append([]grpc.ServerOption{
		grpc.ChainUnaryInterceptor(m.interceptUnary), grpc.ChainStreamInterceptor(m.interceptStream),
		// As etcd does, hang up on clients that ping often or without a stream.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second}),
	}, cfg.ServerOptions...)...)
	s := &services{member: m, store: c.Store}
	pb.RegisterKVServer(m.server, s)
	pb.RegisterMaintenanceServer(m.server, s)
	pb.RegisterClusterServer(m.server, s)
	healthpb.RegisterHealthServer(m.server, s)
	if cfg.Register != nil {
		cfg.Register(m, m.server)
	}
	go m.server.Serve(gatedListener{m.listener, m}) //nolint:errcheck // it ends when the server stops
	return m
}

func (m *Member) stop() {
	m.SetFaults(Down) // Stop would wait for handshakes that a blackhole holds up
	m.server.Stop()
}

func (m *Member) arrive(method string) (Hook, time.Duration) {
	m.cluster.mu.Lock()
	defer m.cluster.mu.Unlock()
	m.calls[method]++
	return m.hook, m.delay
}

func (m *Member) interceptUnary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	call := Call{Member: m, Method: info.FullMethod, Request: req}
	read, _ := req.(*pb.RangeRequest)
	if string(read.GetKey()) == rpc.ProbeKey {
		call.Method = Probe
	}
	hook, delay := m.arrive(call.Method)
	call.Serve = func() (any, error) {
		if err := wait.For(ctx, delay); err != nil {
			return nil, err
		}
		if err := m.admit(ctx, read.GetSerializable() || call.Method == pb.Maintenance_Status_FullMethodName); err != nil {
			return nil, err
		}
		return handler(ctx, req)
	}
	if hook != nil {
		return hook(ctx, call)
	}
	return call.Serve()
}

func (m *Member) interceptStream(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	m.arrive(info.FullMethod)
	if err := m.admit(stream.Context(), false); err != nil {
		return err
	}
	return handler(srv, stream)
}

// admit makes the checks that etcd makes when a call arrives.
func (m *Member) admit(ctx context.Context, learnerServes bool) error {
	required := metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataRequireLeaderKey)
	switch {
	case m.Has(Learner) && !learnerServes:
		return rpctypes.ErrGRPCNotSupportedForLearner
	case slices.Contains(required, rpctypes.MetadataHasLeader) && m.Leader() == 0:
		return rpctypes.ErrGRPCNoLeader
	}
	return nil
}
