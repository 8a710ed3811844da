package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/proxy"
	"github.com/outrigger/outrigger/metrics"
)

type proxyFlags struct {
	listenFlags
	proxy.Config
	httpAddress         string
	autoSync, drainTime time.Duration
}

func newProxy(upstream *upstreamFlags) *cobra.Command {
	var p proxyFlags
	cmd := &cobra.Command{
		Use:   "proxy",
		Short: "Give any etcd client Outrigger's failover, as a sidecar",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return p.run(cmd.Context(), upstream) },
	}
	f := cmd.Flags()
	p.register(f)
	f.StringVar(&p.AdvertiseURL, "advertise-client-url", "", "the proxy's URL in member lists (default: the listener's)")
	f.StringVar(&p.httpAddress, "metrics-addr", "127.0.0.1:23791", "host:port for /metrics, /livez and /readyz; empty for none")
	f.IntVar(&p.MaxRequestBytes, "max-request-bytes", 2<<20, "largest message taken from a caller")
	f.IntVar(&p.MaxStreams, "max-streams", 10000, "most calls and streams open at once")
	f.DurationVar(&p.autoSync, "auto-sync-interval", 0, "how often to follow the membership; 0 for never")
	f.DurationVar(&p.drainTime, "drain-timeout", 10*time.Second, "how long calls may take to finish after SIGTERM")
	return cmd
}

func (p *proxyFlags) run(ctx context.Context, upstream *upstreamFlags) error {
	if p.MaxRequestBytes <= 0 || p.MaxStreams <= 0 {
		return errors.New("--max-request-bytes and --max-streams must be positive")
	}
	cfg, opts, err := upstream.config()
	if err != nil {
		return err
	}
	listener, err := p.listen(upstream.cert != "")
	if err != nil {
		return err
	}
	defer listener.Close()
	p.AdvertiseURL = cmp.Or(p.AdvertiseURL, listener.url)
	if p.AdvertiseURL == "" {
		return errors.New("to listen on all addresses, give --advertise-client-url too")
	}
	p.Credentials = listener.credentials

	// Idle probes keep /readyz true to life when no call passes.
	cfg.AutoSyncInterval, cfg.DialKeepAliveTime, cfg.PermitWithoutStream = p.autoSync, 10*time.Second, true
	// A ping that times out would end the Lock and Campaign calls that wait on its connection.
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: math.MaxInt64}))
	collector := metrics.NewCollector()
	cli, err := client.New(cfg, append(opts, collector.Option(), client.WithWaitForever(), client.WithReadBatching())...)
	if err != nil {
		return err
	}
	defer cli.Close()
	server, err := proxy.New(cli, p.Config)
	if err != nil {
		return err
	}

	failed := make(chan error, 2)
	fields := []zap.Field{zap.String("url", p.AdvertiseURL)}
	if p.httpAddress != "" {
		l, err := net.Listen("tcp", p.httpAddress)
		if err != nil {
			return fmt.Errorf("--metrics-addr: %w", err)
		}
		web := &http.Server{Handler: pages(cli, server, collector), ReadHeaderTimeout: 10 * time.Second}
		defer web.Close()
		go func() { failed <- web.Serve(l) }()
		fields = append(fields, zap.Stringer("metrics", l.Addr()))
	}
	go func() { failed <- server.Serve(listener) }()
	cli.GetLogger().Info("the proxy is listening", fields...)
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	server.Drain(p.drainTime)
	return err
}

func pages(cli *clientv3.Client, server *proxy.Proxy, collector *metrics.Collector) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /livez", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		// An election is no cause to take every proxy out of service at once.
		switch s := client.Health(cli); {
		case server.Draining():
			http.Error(w, "shutting down", http.StatusServiceUnavailable)
		case s.Quorum == health.Lost || s.Quorum != health.Proven && s.Term == 0:
			http.Error(w, s.String(), http.StatusServiceUnavailable)
		default:
			fmt.Fprintln(w, "ok")
		}
	})
	return mux
}
