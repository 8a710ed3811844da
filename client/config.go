package client

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/logutil"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/keepalive"
	"github.com/outrigger/outrigger/resolver"
)

// minPingInterval is the shortest ping interval that gRPC allows.
const minPingInterval = 10 * time.Second

// wire returns a copy of cfg with Outrigger fitted under it.
func wire(cfg clientv3.Config, opts []Option) (clientv3.Config, *wiring, error) {
	var err error
	if cfg.Endpoints, err = cleanEndpoints(cfg); err != nil {
		return cfg, nil, err
	}
	if cfg.Logger, err = loggerFor(cfg); err != nil {
		return cfg, nil, err
	}
	var s settings
	s.balancer.Logger = cfg.Logger
	s.retry.MaxAttempts, s.retry.Backoff, s.retry.Jitter = cfg.MaxUnaryRetries, cfg.BackoffWaitBetween, cfg.BackoffJitterFraction
	if cfg.PermitWithoutStream && cfg.DialKeepAliveTime > 0 {
		// etcd hangs up on a client that pings without a stream. Probes do the same job.
		s.balancer.IdleProbeInterval = max(cfg.DialKeepAliveTime, minPingInterval)
	}
	cfg.PermitWithoutStream = false
	if pings := keepalive.Pings(); cfg.DialKeepAliveTime <= 0 {
		cfg.DialKeepAliveTime, cfg.DialKeepAliveTimeout = pings.Time, cmp.Or(cfg.DialKeepAliveTimeout, pings.Timeout)
	}
	s.streams.HandBackRefusals = true
	for _, opt := range opts {
		if err := opt(&s); err != nil {
			return cfg, nil, fmt.Errorf("outrigger: %w", err)
		}
	}

	w := newWiring(s, cfg.Username, cfg.Password)
	cfg.Context = context.WithValue(cmp.Or(cfg.Context, context.Background()), wiringKey{}, w)
	cfg.DialOptions = slices.Concat(
		// These drop clientv3's retry loop, which can send a write twice. The caller may override them.
		[]grpc.DialOption{grpc.WithUnaryInterceptor(nil), grpc.WithStreamInterceptor(nil), balancer.FastReconnect()},
		cfg.DialOptions,
		// Being innermost, Outrigger sees requests as the caller's interceptors leave them.
		[]grpc.DialOption{grpc.WithChainUnaryInterceptor(w.unary), grpc.WithChainStreamInterceptor(w.stream)},
		w.sessions.Binding.DialOptions(),
	)
	return cfg, w, nil
}

func cleanEndpoints(cfg clientv3.Config) ([]string, error) {
	endpoints, err := resolver.Parse(cfg.Endpoints...)
	if err != nil {
		return nil, fmt.Errorf("outrigger: %w", err)
	}
	if len(endpoints) == 0 {
		return nil, clientv3.ErrNoAvailableEndpoints
	}
	// As in clientv3, the first endpoint decides for all whether to use TLS.
	first := endpoints[0]
	secure := first.Security == resolver.TLS || first.Security == resolver.Configured && cfg.TLS != nil
	var urls []string
	for _, e := range endpoints {
		switch {
		case e.NeedsDialer() && len(cfg.DialOptions) == 0:
			return nil, fmt.Errorf("outrigger: endpoint %q: missing port", e.URL)
		case e.Security == resolver.TLS && !secure, e.Security == resolver.Plaintext && secure:
			return nil, fmt.Errorf("outrigger: endpoint %q: disagrees with %q about TLS; a client uses it for all endpoints or for none", e.URL, first.URL)
		}
		urls = append(urls, e.URL)
	}
	return urls, nil
}

// loggerFor returns the logger that clientv3 would make, so that both use the same.
func loggerFor(cfg clientv3.Config) (*zap.Logger, error) {
	switch {
	case cfg.Logger != nil:
		return cfg.Logger, nil
	case cfg.LogConfig != nil:
		return cfg.LogConfig.Build()
	}
	logger, err := logutil.CreateDefaultZapLogger(clientv3.ClientLogLevel())
	if err != nil {
		return nil, err
	}
	return logger.Named("etcd-client"), nil
}
