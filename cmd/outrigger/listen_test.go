package main

import (
	"crypto/tls"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/cluster"
)

func TestTLSListenerRefusesACallerWithoutACertificate(t *testing.T) {
	t.Parallel()
	c, ctx := startCluster(t, cluster.Config{Size: 1, TLS: true, ClientCertAuth: true}), bounded(t)
	cert, key, ca := c.ClientFiles()
	s := startProxy(t, c, "--cert", cert, "--key", key, "--cacert", ca, "--cert-file", cert, "--key-file", key, "--trusted-ca-file", ca)
	put := func(cfg *tls.Config) error {
		conn := must(grpc.NewClient(strings.TrimPrefix(s.url, "http://"), grpc.WithTransportCredentials(credentials.NewTLS(cfg))))
		defer conn.Close()
		_, err := pb.NewKVClient(conn).Put(ctx, &pb.PutRequest{Key: []byte("key")})
		return err
	}

	require.NoError(t, put(c.ClientTLS()))
	anonymous := c.ClientTLS()
	anonymous.Certificates = nil
	assert.Equal(t, codes.Unavailable, status.Code(put(anonymous)))
	assert.EqualValues(t, 1, must(c.Admin().Get(ctx, "key")).Kvs[0].Version)
}

func TestUnixListenerReplacesOnlyADeadSocket(t *testing.T) {
	t.Parallel()
	c, ctx := startCluster(t, cluster.Config{Size: 1}), bounded(t)
	dir := must(os.MkdirTemp("", "proxy")) // t.TempDir can be too long for a socket's path
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	path := filepath.Join(dir, "sock")
	dead := must(net.ListenUnix("unix", &net.UnixAddr{Name: path}))
	dead.SetUnlinkOnClose(false)
	require.NoError(t, dead.Close())

	s := startProxy(t, c, "--listen-addr", "unix:"+path)
	_, err := listenUnix(path)
	require.ErrorContains(t, err, "address already in use")

	s.url = "unix://" + path
	cli := s.connect(t, "", "")
	require.NoError(t, cli.Sync(ctx))
	assert.Equal(t, []string{s.url}, cli.Endpoints())
	must(cli.Put(ctx, "key", "v"))
	require.NoError(t, s.stop())
	assert.NoFileExists(t, path)
}
