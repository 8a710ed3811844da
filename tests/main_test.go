// Package tests checks Outrigger against real etcd processes.
//
// Tests assert what must hold on any machine. Time limits are in the benchmark.
package tests

import (
	"context"
	"flag"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/tests/harm"
	"github.com/outrigger/outrigger/tests/load"
)

// patience bounds every wait for a condition. It is far above any normal duration.
const patience = 30 * time.Second

func TestMain(m *testing.M) {
	harm.Main()
	// It is reserve that limits how many tests run at once.
	if err := flag.Set("test.parallel", "1000"); err != nil {
		panic(err)
	}
	debug.SetGCPercent(400)
	m.Run()
}

func startCluster(tb testing.TB, cfg etcdtest.Config) *etcdtest.Cluster {
	tb.Helper()
	reserve(tb, quiet)
	if cfg.Env == nil {
		cfg.Env = thriftyMember
	}
	c, err := etcdtest.Start(tb.Context(), cfg)
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, c.Close()) })
	return c
}

// connect returns a client once it has found every endpoint healthy or a learner.
func connect(tb testing.TB, cfg clientv3.Config, opts ...client.Option) *clientv3.Client {
	tb.Helper()
	cli := open(tb, cfg, opts...)
	require.NoError(tb, load.AwaitReady(bounded(tb), cli))
	return cli
}

// open returns a client at once. Its log is printed if the test fails.
func open(tb testing.TB, cfg clientv3.Config, opts ...client.Option) *clientv3.Client {
	tb.Helper()
	core, logs := observer.New(zap.InfoLevel)
	if cfg.Logger == nil {
		cfg.Logger = zap.New(core)
	}
	cli, err := client.New(cfg, opts...)
	require.NoError(tb, err)
	tb.Cleanup(func() {
		if tb.Failed() {
			for _, entry := range logs.All() {
				tb.Log(entry.Time.Format("05.000"), entry.Message, entry.ContextMap())
			}
			tb.Log(client.Health(cli))
		}
		_ = cli.Close() // the test may have closed it
	})
	return cli
}

func configFor(c *etcdtest.Cluster) clientv3.Config {
	return clientv3.Config{Endpoints: c.Endpoints(), TLS: c.ClientTLS()}
}

func withoutMember(cfg clientv3.Config, m *etcdtest.Member) clientv3.Config {
	cfg.Endpoints = slices.DeleteFunc(slices.Clone(cfg.Endpoints), func(endpoint string) bool { return endpoint == m.Endpoint() })
	return cfg
}

func bounded(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(tb.Context(), patience)
	tb.Cleanup(cancel)
	return ctx
}

func eventually(tb testing.TB, what string, condition func() bool) {
	tb.Helper()
	require.NoError(tb, load.Until(bounded(tb), what, condition))
}

// must unwraps the result of a call that the test cannot go on without.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// verdict returns the client's view of a member.
func verdict(cli *clientv3.Client, m *etcdtest.Member) health.Member {
	return load.ViewOf(client.Health(cli), m)
}

func awaitState(tb testing.TB, cli *clientv3.Client, m *etcdtest.Member, state health.State) {
	tb.Helper()
	require.NoError(tb, load.AwaitState(bounded(tb), cli, m, state))
}
