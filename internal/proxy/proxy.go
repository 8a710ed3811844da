// Package proxy forwards the etcd v3 gRPC API over one Outrigger connection, with no cache.
package proxy

import (
	"context"
	"math"
	"strings"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/outrigger/outrigger/internal/batch"
	"github.com/outrigger/outrigger/internal/rpc"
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
	p := &Proxy{cfg: cfg, upstream: upstream, opts: []grpc.CallOption{grpc.MaxCallRecvMsgSize(math.MaxInt32), batch.ReadOnly{}}}
	p.serving, p.drain = context.WithCancel(context.Background())
	p.Server = grpc.NewServer(
		grpc.Creds(cfg.Credentials),
		grpc.ForceServerCodecV2(codec{encoding.GetCodecV2("proto")}),
		grpc.MaxRecvMsgSize(cfg.MaxRequestBytes),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		grpc.ConnectionTimeout(5*time.Second), // even Stop waits for a caller that never shakes hands
		// Callers are near, so the pings by which gRPC sizes its windows would be all cost.
		grpc.StaticStreamWindowSize(256<<10), grpc.StaticConnWindowSize(4<<20),
		grpc.NumStreamWorkers(64), // their stacks have grown already
	)
	return p, p.register()
}

// route is one method that the proxy forwards.
type route struct {
	*Proxy
	rpc.Method
	request, reply protoreflect.MessageType
	desc           grpc.StreamDesc
}

func (p *Proxy) register() (err error) {
	services := map[string]grpc.ServiceDesc{}
	for _, m := range rpc.Methods() {
		serviceName, methodName, _ := strings.Cut(strings.TrimPrefix(m.Name, "/"), "/")
		service, r := services[serviceName], &route{Proxy: p, Method: m}
		if r.request, r.reply, err = messageTypes(m.Name); err != nil {
			return err
		}
		service.ServiceName = serviceName
		if m.Kind == rpc.Resumed || m.Kind == rpc.Restarted {
			r.desc = grpc.StreamDesc{StreamName: methodName, Handler: r.forwardStream, ServerStreams: true, ClientStreams: m.Kind == rpc.Resumed}
			service.Streams = append(service.Streams, r.desc)
		} else {
			service.Methods = append(service.Methods, grpc.MethodDesc{MethodName: methodName, Handler: r.forwardCall})
		}
		services[serviceName] = service
	}
	for _, service := range services {
		p.RegisterService(&service, nil)
	}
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
