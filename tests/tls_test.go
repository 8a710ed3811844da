package tests

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/tests/fakedns"
	"github.com/outrigger/outrigger/tests/load"
)

func TestEachMemberIsVerifiedAgainstItsOwnName(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{ClientCertAuth: true})
	members, dns := c.Members(), fakedns.Start(t)
	cfg := clientv3.Config{TLS: c.ClientTLS()}
	cfg.TLS.VerifyConnection = func(s tls.ConnectionState) error {
		assert.Equal(t, s.PeerCertificates[0].Subject.CommonName+"."+etcdtest.Domain, s.ServerName)
		return nil
	}
	for _, m := range members {
		dns.SetHost(m.ServerName(), "127.0.0.1")
		cfg.Endpoints = append(cfg.Endpoints, fmt.Sprintf("https://%s:%d", m.ServerName(), portOf(m)))
	}
	before := open(t, cfg, client.WithDNS(dns.Resolver(), 0))
	awaitServers(t, before, members...)
	demote(t, c, members[0])
	require.NoError(t, members[0].Kill())
	for _, cli := range []*clientv3.Client{before, open(t, cfg, client.WithDNS(dns.Resolver(), 0))} {
		eventually(t, "the other two serve", func() bool { return len(servedBy(t, cli, 6)) == 2 })
		write(t, cli, "k", 1)
	}
}

func TestRotatedFilesNeedNoNewClient(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{ClientCertAuth: true})
	cli := connect(t, clientv3.Config{Endpoints: c.Endpoints()}, client.WithTLSFiles(c.ClientFiles()))
	watch, _ := watchOn(t.Context(), t, c, cli, "k")
	require.NoError(t, c.RotateCA())
	for _, m := range c.Members() {
		require.NoError(t, m.Kill())
		awaitState(t, cli, m, health.Unreachable)
		require.NoError(t, m.Restart(t.Context()))
		awaitState(t, cli, m, health.Healthy)
		expectEvents(t, watch, write(t, cli, "k", 2)...)
		assert.Equal(t, m.ID(), must(cli.Status(bounded(t), m.Endpoint())).Header.MemberId)
	}
}

func TestCallsFailAtOnceWhenNoEndpointPassesVerification(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{ClientCertAuth: true})
	for cause, spoil := range map[string]func(*tls.Config){
		"unknown authority": func(cfg *tls.Config) { cfg.RootCAs = x509.NewCertPool() },
		"expired":           func(cfg *tls.Config) { cfg.Time = func() time.Time { return time.Now().AddDate(1, 0, 0) } },
		"remote error: tls": func(cfg *tls.Config) { cfg.Certificates = nil },
	} {
		cfg := configFor(c)
		spoil(cfg.TLS)
		cli := open(t, cfg)
		_, err := cli.Put(bounded(t), "k", "v")
		require.ErrorContains(t, err, cause)
		assert.Equal(t, codes.FailedPrecondition, status.Code(err))
		assert.True(t, load.NotApplied(err))
		require.ErrorContains(t, expectEnd(t, cli.Watch(bounded(t), "k")), cause)
		require.NoError(t, cli.Close())
	}
}

func TestWrongAuthorityIsNamed(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{Size: 1, TLS: true})
	cli := open(t, clientv3.Config{Endpoints: c.Endpoints(), TLS: &tls.Config{RootCAs: x509.NewCertPool()}})
	awaitState(t, cli, c.Members()[0], health.Unreachable)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	err := client.WaitReady(ctx, cli)
	assert.ErrorContains(t, err, "unknown authority")
	assert.ErrorContains(t, err, strings.TrimPrefix(c.Endpoints()[0], "https://"))
}

func TestServerNameServesForEndpointsThatTheCertificateLacks(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{Size: 1, TLS: true})
	direct := strings.TrimPrefix(c.Endpoints()[0], "https://")
	named := func(endpoint, serverName string) clientv3.Config {
		cfg := clientv3.Config{Endpoints: []string{endpoint}, TLS: c.ClientTLS(), DialOptions: []grpc.DialOption{
			grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, "tcp", direct)
			}),
		}}
		cfg.TLS.ServerName = serverName
		return cfg
	}
	get := func(cli *clientv3.Client) error {
		_, err := cli.Get(bounded(t), "k")
		return err
	}
	const unlisted = "https://127.0.0.9:2379" // the certificates list 127.0.0.1
	require.NoError(t, get(open(t, named(unlisted, etcdtest.Domain))))
	require.ErrorContains(t, get(open(t, named(unlisted, "wrong.test"))), "not wrong.test")
	require.NoError(t, get(openStock(t, named(direct, "wrong.test"))))
	require.NoError(t, get(open(t, named(direct, "wrong.test"))))

	untrusted := named(unlisted, etcdtest.Domain)
	untrusted.TLS.RootCAs = x509.NewCertPool()
	require.ErrorContains(t, get(open(t, untrusted)), "unknown authority")
	vetoed := named(unlisted, etcdtest.Domain)
	vetoed.TLS.VerifyConnection = func(s tls.ConnectionState) error { return fmt.Errorf("x509: vetoed %d chain", len(s.VerifiedChains)) }
	require.ErrorContains(t, get(open(t, vetoed)), "vetoed 1 chain")
}
