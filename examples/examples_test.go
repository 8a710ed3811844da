// Package examples runs the examples that take a cluster's endpoints.
package examples

import (
	"context"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outrigger/outrigger/etcdtest"
)

func TestExamplesRun(t *testing.T) {
	prints := map[string]string{
		"kubernetes": "stored: true", "stubs": "holding /outrigger-example/lock/",
		"parts": "read at revision", "policy": "read from member",
	}
	dir := t.TempDir()
	build := []string{"build", "-ldflags=-s -w", "-o", dir}
	for name := range prints {
		build = append(build, "./"+name)
	}
	out, err := exec.CommandContext(t.Context(), "go", build...).CombinedOutput()
	require.NoError(t, err, "%s", out)
	endpoints := strings.Join(etcdtest.New(t, etcdtest.Config{}).Endpoints(), ",")
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for name, want := range prints {
		out, err := exec.CommandContext(ctx, filepath.Join(dir, name), "-endpoints", endpoints).CombinedOutput()
		require.NoError(t, err, "%s: %s", name, out)
		assert.Contains(t, string(out), want)
	}
}
