package main

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
)

// BenchmarkAgainstGRPCProxy fails if the proxy is slower than etcd's own. Each has a process to itself.
func BenchmarkAgainstGRPCProxy(b *testing.B) {
	c, ctx := startCluster(b, etcdtest.Config{}), b.Context()
	binary := filepath.Join(b.TempDir(), "outrigger")
	require.NoError(b, exec.Command("go", "build", "-o", binary, ".").Run())
	listen, _ := freeAddresses()
	cmd := exec.Command(binary, "proxy", endpointsFlag(c), "--listen-addr", listen, "--metrics-addr=")
	require.NoError(b, cmd.Start())
	defer func() { assert.NoError(b, errors.Join(cmd.Process.Signal(syscall.SIGTERM), cmd.Wait())) }()
	ours, theirs := sidecar{url: listen}.connect(b, "", ""), sidecar{url: must(c.StartGRPCProxy(ctx))}.connect(b, "", "")

	for _, op := range []clientv3.Op{clientv3.OpPut("key", "value"), clientv3.OpGet("key")} {
		for _, callers := range []int{1, 64} {
			b.Run(fmt.Sprintf("put=%t/%d-callers", op.IsPut(), callers), func(b *testing.B) {
				ratio := load.ThroughputRatio(callers, func(int) { must(ours.Do(ctx, op)) }, func(int) { must(theirs.Do(ctx, op)) })
				b.ReportMetric(ratio, "ratio")
				assert.GreaterOrEqual(b, ratio, 1.0)
			})
		}
	}
}
