// Package proxy forwards the etcd v3 gRPC API over one Outrigger connection, with no cache.
package proxy

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// Config configures a [Proxy].
type Config struct {
	// AdvertiseURL stands in member lists for every client URL, so that callers which
	// sync their endpoints stay on the proxy.
	AdvertiseURL string
	// Credentials secure the listener. Nil is plaintext.
	Credentials credentials.TransportCredentials
	// MaxRequestBytes bounds a caller's message, and MaxStreams the calls and streams open at once.
	MaxRequestBytes, MaxStreams int
}

// Proxy is a gRPC server that forwards to etcd.
type Proxy struct {
	*grpc.Server

	cfg      Config
	upstream *clientv3.Client
	opts     []grpc.CallOption
	open     atomic.Int64
	// serving ends when the drain begins.
	serving context.Context
	drain   context.CancelFunc
}

// New returns a proxy over a client from client.New.
func New(upstream *clientv3.Client, cfg Config) (*Proxy, error) {
	p := &Proxy{cfg: cfg, upstream: upstream, opts: []grpc.CallOption{grpc.MaxCallRecvMsgSize(math.MaxInt32)}}
	p.serving, p.drain = context.WithCancel(context.Background())
	p.Server = grpc.NewServer(
		grpc.Creds(cfg.Credentials),
		grpc.MaxRecvMsgSize(cfg.MaxRequestBytes),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		grpc.ConnectionTimeout(5*time.Second), // even Stop waits for a caller that never shakes hands
		// Callers are near, so the pings by which gRPC sizes its windows would be all cost.
		grpc.StaticStreamWindowSize(256<<10), grpc.StaticConnWindowSize(4<<20),
		grpc.NumStreamWorkers(64), // their stacks have grown already
	)
	for _, file := range []protoreflect.FileDescriptor{
		(&pb.RangeRequest{}).ProtoReflect().Descriptor().ParentFile(),
		(&v3lockpb.LockRequest{}).ProtoReflect().Descriptor().ParentFile(),
		(&v3electionpb.CampaignRequest{}).ProtoReflect().Descriptor().ParentFile(),
		(&healthpb.HealthCheckRequest{}).ProtoReflect().Descriptor().ParentFile(),
	} {
		for i := range file.Services().Len() {
			if err := p.register(file.Services().Get(i)); err != nil {
				return nil, err
			}
		}
	}
	return p, nil
}

// route is one method that the proxy forwards.
type route struct {
	*Proxy
	name           string
	desc           grpc.StreamDesc
	request, reply protoreflect.MessageType
}

func (p *Proxy) register(service protoreflect.ServiceDescriptor) (err error) {
	desc := grpc.ServiceDesc{ServiceName: string(service.FullName())}
	for i := range service.Methods().Len() {
		method := service.Methods().Get(i)
		r := &route{Proxy: p, name: "/" + desc.ServiceName + "/" + string(method.Name())}
		if r.request, err = protoregistry.GlobalTypes.FindMessageByName(method.Input().FullName()); err != nil {
			return err
		}
		if r.reply, err = protoregistry.GlobalTypes.FindMessageByName(method.Output().FullName()); err != nil {
			return err
		}
		if !method.IsStreamingServer() {
			desc.Methods = append(desc.Methods, grpc.MethodDesc{MethodName: string(method.Name()), Handler: r.forwardCall})
			continue
		}
		r.desc = grpc.StreamDesc{StreamName: string(method.Name()), Handler: r.forwardStream, ServerStreams: true, ClientStreams: method.IsStreamingClient()}
		desc.Streams = append(desc.Streams, r.desc)
	}
	p.RegisterService(&desc, nil)
	return nil
}

// Draining reports whether [Proxy.Drain] has begun.
func (p *Proxy) Draining() bool { return p.serving.Err() != nil }

// Drain stops taking calls, ends the streams that their callers will resume, and gives
// the rest until limit to finish.
func (p *Proxy) Drain(limit time.Duration) {
	force := time.AfterFunc(limit, p.Stop)
	defer force.Stop()
	p.drain()
	p.GracefulStop()
}
