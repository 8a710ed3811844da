package api

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/outrigger/outrigger/"

// A package may import only those in the rows below its own.
var layers = [][]string{
	{"cmd/outrigger"},
	{"metrics", "internal/proxy"},
	{"client", "lock", "etcdtest/install"},
	{"keepalive", "etcdtest"},
	{"retry"},
	{"internal/batch", "internal/monotonic", "internal/receipt"},
	{"balancer", "internal/channel", "internal/unary"},
	{"internal/pool"},
	{"health", "resolver"},
	{"internal/evidence", "internal/endpoint"},
	{"internal/rpc", "internal/backlog", "internal/backoff", "internal/timing", "internal/queue", "internal/release", "internal/wait"},
}

func TestPackagesKeepToTheirLayers(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...").Output()
	require.NoError(t, err)
	layerOf := func(pkg string) int {
		return slices.IndexFunc(layers, func(row []string) bool { return slices.Contains(row, pkg) })
	}
	var checked int
	for line := range strings.Lines(string(out)) {
		fields := strings.Fields(line)
		pkg := strings.TrimPrefix(fields[0], module)
		if strings.HasPrefix(pkg, "tests") || strings.HasPrefix(pkg, "examples") {
			continue
		}
		checked++
		require.NotEqual(t, -1, layerOf(pkg), "%s has no layer", pkg)
		for _, imported := range fields[1:] {
			if own, ok := strings.CutPrefix(imported, module); ok {
				assert.Greater(t, layerOf(own), layerOf(pkg), "%s imports %s", pkg, own)
			}
			if pkg != "balancer" {
				assert.NotContains(t, imported, "google.golang.org/grpc/balancer", "imported by %s", pkg)
			}
		}
	}
	assert.Len(t, slices.Concat(layers...), checked)
}
