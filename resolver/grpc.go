// Package resolver is a gRPC resolver for lists of etcd endpoints, which it follows through DNS.
//
// It takes every form that clientv3 takes (host:port, http and https URLs, unix and unixs
// sockets), and srv://DOMAIN or srv://DOMAIN/NAME for SRV discovery.
package resolver

import (
	"errors"
	"fmt"

	grpcresolver "google.golang.org/grpc/resolver"

	"github.com/outrigger/outrigger/internal/endpoint"
)

// Scheme selects this resolver in a gRPC target, whose path is a list of endpoints:
//
//	outrigger:///https://a:2379,https://b:2379
//
// Importing the package registers it.
const Scheme = "outrigger"

func init() { grpcresolver.Register(builder{}) }

type builder struct{}

func (builder) Scheme() string { return Scheme }

func (builder) Build(target grpcresolver.Target, cc grpcresolver.ClientConn, opts grpcresolver.BuildOptions) (grpcresolver.Resolver, error) {
	endpoints, err := endpoint.Parse(target.Endpoint())
	if err == nil && len(endpoints) == 0 {
		err = errors.New("the target lists no endpoint")
	}
	cfg := endpoint.Lookup{TLS: endpoint.UsesTLS(opts.DialCreds), KeepNames: opts.Dialer != nil}
	for _, e := range endpoints {
		if !e.Allows(cfg.TLS) {
			err = errors.Join(err, fmt.Errorf("endpoint %q: disagrees with the connection's credentials about TLS", e.URL))
		}
	}
	if err != nil {
		return nil, fmt.Errorf("outrigger: %w", err)
	}
	d := NewDiscovery(cfg, func(targets []endpoint.Target) { update(cc, targets) })
	d.Set(endpoints)
	return grpcResolver{d}, nil
}

func update(cc grpcresolver.ClientConn, targets []endpoint.Target) {
	var state grpcresolver.State
	var failures error
	for _, t := range targets {
		if t.Err != nil {
			failures = errors.Join(failures, t.Err)
			continue
		}
		address := grpcresolver.Address{Addr: t.Address, ServerName: t.ServerName}
		state.Endpoints = append(state.Endpoints, grpcresolver.Endpoint{Addresses: []grpcresolver.Address{address}})
	}
	if len(state.Endpoints) > 0 {
		_ = cc.UpdateState(state) // a balancer that objects is offered the next change
	} else if !errors.Is(failures, endpoint.ErrResolving) {
		cc.ReportError(failures)
	}
}

type grpcResolver struct{ *Discovery }

func (m grpcResolver) ResolveNow(grpcresolver.ResolveNowOptions) { m.Discovery.ResolveNow() }
