package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/etcd/client/pkg/v3/logutil"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/internal/endpoint"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/keepalive"
)

// wire returns a copy of cfg with Outrigger fitted under it.
func wire(cfg clientv3.Config, opts []Option) (clientv3.Config, *wiring, error) {
	if slices.Contains(cfg.DialOptions, grpc.DialOption(wired{})) {
		return cfg, nil, errors.New("outrigger: the Config comes from Configure; pass it to clientv3.New")
	}
	var err error
	if cfg.Logger, err = loggerFor(cfg); err != nil {
		return cfg, nil, err
	}
	s := settings{policy: balancer.Default(), streams: []keepalive.Option{keepalive.ForClientv3()}}
	s.pool.Logger, s.pool.FollowMembership = cfg.Logger, cfg.AutoSyncInterval > 0
	s.pool.FixedToken = cfg.Token
	s.retry.MaxAttempts, s.retry.Backoff, s.retry.Jitter = cfg.MaxUnaryRetries, cfg.BackoffWaitBetween, cfg.BackoffJitterFraction
	if cfg.PermitWithoutStream && cfg.DialKeepAliveTime > 0 {
		// etcd hangs up on a client that pings without a stream. Probes do the same job.
		s.pool.Monitor.IdleInterval = max(cfg.DialKeepAliveTime, timing.MinPingInterval)
	}
	cfg.PermitWithoutStream = false
	for _, opt := range opts {
		if err := opt(&s); err != nil {
			return cfg, nil, fmt.Errorf("outrigger: %w", err)
		}
	}
	var secure bool
	if cfg.Endpoints, secure, err = cleanEndpoints(cfg, s.tls != nil); err != nil {
		return cfg, nil, err
	}
	if secure && cfg.TLS != nil && cfg.TLS.ServerName != "" && !cfg.TLS.InsecureSkipVerify {
		s.dialDefaults = append(s.dialDefaults, grpc.WithTransportCredentials(acceptingServerName(cfg.TLS)))
	}
	if s.tls != nil {
		cfg.DialOptions = append(slices.Clip(cfg.DialOptions), grpc.WithTransportCredentials(s.tls))
	}

	w := newWiring(s, cfg.Username, cfg.Password)
	cfg.Context = context.WithValue(cmp.Or(cfg.Context, context.Background()), wiringKey{}, w)
	cfg.DialOptions = slices.Concat(
		// These drop clientv3's retry loop, which can send a write twice. The caller may override them.
		[]grpc.DialOption{grpc.WithUnaryInterceptor(nil), grpc.WithStreamInterceptor(nil), balancer.FastReconnect()},
		s.dialDefaults,
		cfg.DialOptions,
		// Being innermost, Outrigger sees requests as the caller's interceptors leave them.
		[]grpc.DialOption{grpc.WithChainUnaryInterceptor(w.unary), grpc.WithChainStreamInterceptor(w.stream), wired{}},
		balancer.Bind(w.binding, s.policy),
	)
	return cfg, w, nil
}

// wired marks a Config that has been through wire. A second pass would nest two retry loops.
type wired struct{ grpc.EmptyDialOption }

func cleanEndpoints(cfg clientv3.Config, tlsFiles bool) (urls []string, secure bool, err error) {
	endpoints, err := endpoint.Parse(cfg.Endpoints...)
	if err != nil {
		return nil, false, fmt.Errorf("outrigger: %w", err)
	}
	if len(endpoints) == 0 {
		return nil, false, clientv3.ErrNoAvailableEndpoints
	}
	// As in clientv3, the first endpoint decides for all whether to use TLS.
	first := endpoints[0]
	secure = tlsFiles || first.Security == endpoint.TLS || first.Security == endpoint.Configured && cfg.TLS != nil
	for _, e := range endpoints {
		switch {
		case e.NeedsDialer() && len(cfg.DialOptions) == 0:
			return nil, false, fmt.Errorf("outrigger: endpoint %q: missing port", e.URL)
		case !e.Allows(secure) && tlsFiles:
			return nil, false, fmt.Errorf("outrigger: endpoint %q: is plaintext, but TLS files were given", e.URL)
		case !e.Allows(secure):
			return nil, false, fmt.Errorf("outrigger: endpoint %q: disagrees with %q about TLS; a client uses it for all endpoints or for none", e.URL, first.URL)
		}
		urls = append(urls, e.URL)
	}
	return urls, secure, nil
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
