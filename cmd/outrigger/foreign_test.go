package main

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outrigger/outrigger/etcdtest"
)

// throughEachFollower runs f once per follower and fault, so that one run hits the member
// that carries the proxy's watches. f calls inject when its watch is in place.
func throughEachFollower(t *testing.T, f func(s sidecar, inject func())) {
	c := startCluster(t, etcdtest.Config{})
	for _, afflict := range []func(*etcdtest.Member){(*etcdtest.Member).Isolate, func(m *etcdtest.Member) { _ = m.Freeze() }} {
		s := startProxy(t, c)
		for _, m := range c.Members() {
			if m != must(c.Leader(t.Context())) {
				f(s, func() { afflict(m) })
				require.NoError(t, c.Heal(t.Context()))
			}
		}
	}
}

// start runs a program that goes on, and returns its input and a function that gives its next line.
func start(t *testing.T, cmd *exec.Cmd) (io.Writer, func() string) {
	in, lines := must(cmd.StdinPipe()), bufio.NewScanner(must(cmd.StdoutPipe()))
	cmd.Stderr = os.Stderr
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	return in, func() string {
		require.True(t, lines.Scan(), "%v ended", cmd.Args)
		return lines.Text()
	}
}

func TestEtcdctlWorksThroughTheProxy(t *testing.T) {
	binary := os.Getenv("OUTRIGGER_ETCDCTL")
	if binary == "" {
		t.Skip("set OUTRIGGER_ETCDCTL to the path of etcdctl")
	}
	t.Parallel()
	command := func(s sidecar, args string) *exec.Cmd {
		return exec.CommandContext(bounded(t), binary, append([]string{"--endpoints", s.url}, strings.Fields(args)...)...)
	}
	expect := func(s sidecar, args, input, want string) string {
		cmd := command(s, args)
		cmd.Stdin = strings.NewReader(input)
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s: %s", args, out)
		require.Contains(t, string(out), want, args)
		return string(out)
	}

	s := startProxy(t, startCluster(t, etcdtest.Config{}))
	expect(s, "put key one", "", "OK")
	expect(s, "txn", "value(\"key\") = \"one\"\n\nput key two\n\n\n", "SUCCESS")
	expect(s, "get key", "", "two")
	lease := strings.Fields(expect(s, "lease grant 60", "", "granted"))[1]
	expect(s, "lease keep-alive --once "+lease, "", "keepalived")
	expect(s, "lease revoke "+lease, "", "revoked")
	expect(s, "lock name echo locked", "", "locked")
	_, elected := start(t, command(s, "elect election candidate"))
	assert.Equal(t, []string{"election", "candidate"}, []string{strings.Split(elected(), "/")[0], elected()})
	expect(s, "snapshot save "+filepath.Join(t.TempDir(), "db"), "", "Snapshot saved")
	expect(s, "user add root:pw", "", "created")
	expect(s, "auth enable", "", "Enabled")
	expect(s, "--user root:pw get key", "", "two")
	require.Error(t, command(s, "get key").Run())
	expect(s, "--user root:pw auth disable", "", "Disabled")

	round := 0
	throughEachFollower(t, func(s sidecar, inject func()) {
		round++
		key := fmt.Sprint("key", round)
		expect(s, "put "+key+" before", "", "OK")
		_, line := start(t, command(s, "watch --rev=1 "+key))
		event := func() []string { return []string{line(), line(), line()} }
		require.Equal(t, []string{"PUT", key, "before"}, event())
		inject()
		for i := range 6 {
			expect(s, fmt.Sprint("put ", key, " v", i), "", "OK")
			expect(s, "get "+key, "", fmt.Sprint("v", i))
			require.Equal(t, []string{"PUT", key, fmt.Sprint("v", i)}, event())
		}
	})
}

func TestNodeClientWorksThroughTheProxy(t *testing.T) {
	modules := os.Getenv("OUTRIGGER_NODE_MODULES")
	if modules == "" {
		t.Skip("set OUTRIGGER_NODE_MODULES to a node_modules directory that has etcd3")
	}
	t.Parallel()
	throughEachFollower(t, func(s sidecar, inject func()) {
		cmd := exec.CommandContext(bounded(t), "node", "testdata/client.js", s.url)
		cmd.Env = append(os.Environ(), "NODE_PATH="+modules)
		in, line := start(t, cmd)
		require.Equal(t, "ready", line())
		inject()
		must(io.WriteString(in, "go\n"))
		require.NoError(t, cmd.Wait())
	})
}
