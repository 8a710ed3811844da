package tests

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

const module = "github.com/outrigger/outrigger/"

func TestPackagesKeepToTheirLayers(t *testing.T) {
	t.Parallel()
	mayImport := map[string][]string{
		"health":    {"internal/wait"},
		"resolver":  nil,
		"balancer":  {"health", "resolver"},
		"retry":     {"health", "balancer", "internal/release"},
		"client":    {"health", "resolver", "balancer", "retry", "keepalive"},
		"metrics":   {"client", "health", "retry"},
		"lock":      {"retry", "internal/wait"},
		"keepalive": {"health", "balancer", "retry", "internal/release"},
	}
	list := func(args ...string) []string {
		return strings.Fields(string(must(exec.CommandContext(t.Context(), "go", append([]string{"list"}, args...)...).Output())))
	}
	for pkg, allowed := range mayImport {
		for _, imported := range list("-f", `{{join .Imports " "}}`, module+pkg) {
			if own, ok := strings.CutPrefix(imported, module); ok {
				assert.Contains(t, allowed, own, "imported by %s", pkg)
			}
		}
		linksServer := slices.ContainsFunc(list("-deps", "-test", module+pkg), func(dep string) bool {
			return strings.HasPrefix(dep, "go.etcd.io/etcd/server/")
		})
		assert.False(t, linksServer, "%s or its tests link the etcd server", pkg)
	}
}
