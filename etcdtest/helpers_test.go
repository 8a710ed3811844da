package etcdtest

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"go.uber.org/zap"
)

// childEnv makes the test binary play a user's program: one of those in TestMain.
const childEnv = "OUTRIGGER_TEST_CHILD"

func TestMain(m *testing.M) {
	switch os.Getenv(childEnv) {
	case "freeze":
		freezeAndWait()
	case "build":
		buildAndPrint(os.Args[1])
	default:
		goleak.VerifyTestMain(m)
	}
}

// child returns the command that runs one of the programs in TestMain.
func child(t *testing.T, program string, args ...string) *exec.Cmd {
	self, err := os.Executable()
	must(t, err)
	cmd := exec.CommandContext(t.Context(), self, args...)
	cmd.Env = append(os.Environ(), childEnv+"="+program)
	return cmd
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func mustName(t *testing.T, err error, cause string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), cause) {
		t.Errorf("got %v, want an error with %q", err, cause)
	}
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
