package etcdtest

import (
	"context"
	"os"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"go.uber.org/zap"
)

func TestMain(m *testing.M) {
	Main()
	if os.Getenv(doomedEnv) != "" {
		runDoomedParent()
	}
	goleak.VerifyTestMain(m)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, cfg Config) *Cluster {
	t.Helper()
	c, err := Start(t.Context(), cfg)
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

func connect(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	cfg.Logger = zap.NewNop()
	cli, err := clientv3.New(cfg)
	must(t, err)
	t.Cleanup(func() { cli.Close() })
	return cli
}

func eventually(t *testing.T, goal string, try func(context.Context) error) {
	t.Helper()
	must(t, poll(within(t, 20*time.Second), goal, try))
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func roles(t *testing.T, c *Cluster) (leader, follower *Member) {
	t.Helper()
	leader, err := c.Leader(t.Context())
	must(t, err)
	follower, err = c.Follower(t.Context())
	must(t, err)
	return leader, follower
}
