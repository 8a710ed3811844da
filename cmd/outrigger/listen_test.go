package main

import (
	"context"
	"crypto/tls"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/etcdtest"
)

func TestTLSListenerRefusesACallerWithoutACertificate(t *testing.T) {
	t.Parallel()
	c, ctx := startCluster(t, etcdtest.Config{Size: 1, TLS: true, ClientCertAuth: true}), bounded(t)
	cert, key, ca := c.ClientFiles()
	s := startProxy(t, c, "--cert", cert, "--key", key, "--cacert", ca, "--cert-file", cert, "--key-file", key, "--trusted-ca-file", ca)

	require.NoError(t, s.putOverTLS(t, c.ClientTLS()))
	anonymous := c.ClientTLS()
	anonymous.Certificates = nil
	assert.Equal(t, codes.Unavailable, status.Code(s.putOverTLS(t, anonymous)))
	assert.EqualValues(t, 1, must(c.Admin().Get(ctx, "key")).Kvs[0].Version)
}

func TestUnixListenerReplacesOnlyADeadSocket(t *testing.T) {
	t.Parallel()
	c, ctx := startCluster(t, etcdtest.Config{Size: 1}), bounded(t)
	path := socketPath(t)
	dead := must(net.ListenUnix("unix", &net.UnixAddr{Name: path}))
	dead.SetUnlinkOnClose(false)
	require.NoError(t, dead.Close())

	s := startProxy(t, c, "--listen-addr", "unix:"+path)
	_, err := listenUnix(path, false)
	require.ErrorContains(t, err, "address already in use")

	s.url = "unix://" + path
	cli := s.connect(t, "", "")
	require.NoError(t, cli.Sync(ctx))
	assert.Equal(t, []string{s.url}, cli.Endpoints())
	must(cli.Put(ctx, "key", "v"))
	require.NoError(t, s.stop())
	assert.NoFileExists(t, path)
}

func TestCertificateIsNotLentToEveryLocalProcess(t *testing.T) {
	t.Parallel()
	c, ctx := startCluster(t, etcdtest.Config{Size: 1, ClientCertAuth: true}), bounded(t)
	cert, key, ca := c.ClientFiles()
	identity := []string{"--cert", cert, "--key", key, "--cacert", ca}
	for _, listen := range [][]string{
		{"--listen-addr", "127.0.0.1:0"},
		{"--listen-addr", "127.0.0.1:0", "--cert-file", cert, "--key-file", key},
		{"--listen-addr", "unix:@outrigger-test"},
	} {
		stopped, stop := context.WithCancel(ctx)
		stop()
		_, err := execute(stopped, slices.Concat([]string{"proxy", endpointsFlag(c), "--metrics-addr="}, identity, listen)...)
		assert.ErrorContains(t, err, "--trust-local-processes", listen)
	}
	must(startProxy(t, c, append(identity, "--trust-local-processes")...).connect(t, "", "").Put(ctx, "key", "v"))

	path := socketPath(t)
	s := startProxy(t, c, append(identity, "--listen-addr", "unix:"+path)...)
	assert.Equal(t, os.FileMode(0o600), must(os.Stat(path)).Mode().Perm())
	s.url = "unix://" + path
	must(s.connect(t, "", "").Put(ctx, "key", "v"))
	require.NoError(t, s.stop())
	assert.NoFileExists(t, path)
}

func TestTrustedCAsFollowTheirFile(t *testing.T) {
	t.Parallel()
	c, next := startCluster(t, etcdtest.Config{Size: 1, ClientCertAuth: true}), startCluster(t, etcdtest.Config{Size: 1, ClientCertAuth: true})
	cert, key, ca := c.ClientFiles()
	_, _, nextCA := next.ClientFiles()
	bundle := filepath.Join(t.TempDir(), "ca.pem")
	require.NoError(t, os.WriteFile(bundle, must(os.ReadFile(ca)), 0o600))
	s := startProxy(t, c, "--cert", cert, "--key", key, "--cacert", ca, "--cert-file", cert, "--key-file", key, "--trusted-ca-file", bundle)
	old, renewed := c.ClientTLS(), c.ClientTLS()
	old.ClientSessionCache, renewed.Certificates = tls.NewLRUClientSessionCache(1), next.ClientTLS().Certificates

	require.NoError(t, s.putOverTLS(t, old))
	require.Error(t, s.putOverTLS(t, renewed))
	require.NoError(t, os.WriteFile(bundle, must(os.ReadFile(nextCA)), 0o600))
	assert.Error(t, s.putOverTLS(t, old))
	assert.NoError(t, s.putOverTLS(t, renewed))
	require.NoError(t, os.WriteFile(bundle, nil, 0o600))
	assert.Error(t, s.putOverTLS(t, renewed))
}

func (s sidecar) putOverTLS(t *testing.T, cfg *tls.Config) error {
	conn := must(grpc.NewClient(strings.TrimPrefix(s.url, "http://"), grpc.WithTransportCredentials(credentials.NewTLS(cfg))))
	defer conn.Close()
	_, err := pb.NewKVClient(conn).Put(bounded(t), &pb.PutRequest{Key: []byte("key")})
	return err
}

func socketPath(t *testing.T) string {
	dir := must(os.MkdirTemp("", "proxy")) // t.TempDir can be too long for a socket's path
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return filepath.Join(dir, "sock")
}
