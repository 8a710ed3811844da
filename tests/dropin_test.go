package tests

import (
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.etcd.io/etcd/client/v3/namespace"
	"go.uber.org/zap"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/partial"
)

func TestClientv3PackagesWorkUnchanged(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cli, ctx := connect(t, configFor(c)), bounded(t)

	session := must(concurrency.NewSession(cli))
	mutex := concurrency.NewMutex(session, "lock")
	require.NoError(t, mutex.Lock(ctx))
	require.NoError(t, mutex.Unlock(ctx))
	require.NoError(t, session.Close())

	events := cli.Watch(ctx, "space/key")
	must(namespace.NewKV(cli, "space/").Put(ctx, "key", "v"))
	assert.Equal(t, "v", string((<-events).Events[0].Kv.Value))

	for _, m := range c.Members() {
		assert.Equal(t, m.ID(), must(cli.Status(ctx, m.Endpoint())).Header.MemberId)
		assert.Equal(t, m.ID(), must(cli.HashKV(ctx, m.Endpoint(), 0)).Header.MemberId)
	}
	snapshot := must(cli.Snapshot(ctx))
	assert.NotEmpty(t, must(io.ReadAll(snapshot)))

	require.NoError(t, cli.Close())
	for _, m := range c.Members() {
		eventually(t, "the sockets are closed", func() bool { n, _ := m.Connections(); return n == 0 })
	}
}

func TestLoginKeepsItsMeaning(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	require.NoError(t, c.EnableAuth(t.Context()))
	cfg := configFor(c)
	cfg.Username, cfg.Password, cfg.Logger = etcdtest.RootUser, "wrong", zap.NewNop()
	_, err := client.New(cfg)
	require.Equal(t, rpctypes.ErrAuthFailed, err)

	cfg.Password = etcdtest.RootPassword
	cli := connect(t, cfg)
	must(cli.Put(bounded(t), "key", "v"))
	must(cli.Status(bounded(t), c.Endpoints()[1]))
	assert.NotEmpty(t, must(cli.Authenticate(bounded(t), cfg.Username, cfg.Password)).Token)
	eventually(t, "the leader is known", func() bool { return client.Health(cli).Leader != 0 })
}

func TestEveryEndpointFormConnects(t *testing.T) {
	t.Parallel()
	plain := startCluster(t, etcdtest.Config{Size: 1})
	secure := startCluster(t, etcdtest.Config{Size: 1, TLS: true})
	address := func(c *etcdtest.Cluster) string { return hostPorts(c.Members()...)[0] }
	dir := must(os.MkdirTemp("", "sock")) // t.TempDir can exceed the length of a socket path
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	socket, secureSocket := filepath.Join(dir, "etcd.sock"), filepath.Join(dir, secure.Members()[0].ServerName())
	forward(t, must(net.Listen("unix", socket)), address(plain))
	forward(t, must(net.Listen("unix", secureSocket)), address(secure))

	forms := map[string]*etcdtest.Cluster{
		address(plain): plain, " HTTP://" + address(plain) + "/ ": plain, "unix://" + socket: plain, "UNIX:" + socket: plain,
		address(secure): secure, "Https://" + address(secure): secure, "unixs://" + secureSocket: secure,
	}
	if v6, err := net.Listen("tcp6", "[::1]:0"); err == nil {
		forward(t, v6, address(plain))
		forms["http://"+v6.Addr().String()] = plain
	}
	for form, c := range forms {
		cli := open(t, clientv3.Config{Endpoints: []string{form, "", form}, TLS: c.ClientTLS()})
		_, err := cli.Put(bounded(t), "key", "v")
		require.NoError(t, err, form)
		assert.Len(t, client.Health(cli).Members, 1)
		require.NoError(t, cli.Close())
	}
}

// forward relays each connection that l accepts to the next of the targets.
func forward(tb testing.TB, l net.Listener, targets ...string) {
	tb.Cleanup(partial.Forward(l, targets...))
}
