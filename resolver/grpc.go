package resolver

import (
	"errors"
	"fmt"

	"google.golang.org/grpc/credentials"
	grpcresolver "google.golang.org/grpc/resolver"
)

// Scheme selects this resolver in a gRPC target, whose path is a list of endpoints:
//
//	outrigger:///https://a:2379,https://b:2379
//
// Importing the package registers it.
const Scheme = "outrigger"

func init() { grpcresolver.Register(NewBuilder(Config{})) }

// NewBuilder returns the resolver with a configuration of its own, for
// grpc.WithResolvers. It takes TLS and KeepNames from the connection.
func NewBuilder(cfg Config) grpcresolver.Builder { return builder{cfg} }

type builder struct{ cfg Config }

func (builder) Scheme() string { return Scheme }

func (b builder) Build(target grpcresolver.Target, cc grpcresolver.ClientConn, opts grpcresolver.BuildOptions) (grpcresolver.Resolver, error) {
	endpoints, err := Parse(target.Endpoint())
	if err == nil && len(endpoints) == 0 {
		err = errors.New("the target lists no endpoint")
	}
	b.cfg.TLS, b.cfg.KeepNames = UsesTLS(opts.DialCreds), opts.Dialer != nil
	for _, e := range endpoints {
		if !e.Allows(b.cfg.TLS) {
			err = errors.Join(err, fmt.Errorf("endpoint %q: disagrees with the connection's credentials about TLS", e.URL))
		}
	}
	if err != nil {
		return nil, fmt.Errorf("outrigger: %w", err)
	}
	d := NewDiscovery(b.cfg, func(targets []Target) { update(cc, targets) })
	d.Set(endpoints)
	return mounted{d}, nil
}

// UsesTLS reports whether a connection with the given credentials is secured.
func UsesTLS(creds credentials.TransportCredentials) bool {
	return creds != nil && creds.Info().SecurityProtocol != "insecure"
}

func update(cc grpcresolver.ClientConn, targets []Target) {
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
	} else if !errors.Is(failures, ErrResolving) {
		cc.ReportError(failures)
	}
}

type mounted struct{ *Discovery }

func (m mounted) ResolveNow(grpcresolver.ResolveNowOptions) { m.Hurry() }
