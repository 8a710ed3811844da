package heavy

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/mod/modfile"
	"golang.org/x/mod/module"
	"golang.org/x/mod/zip"
)

const (
	library = "github.com/outrigger/outrigger"
	root    = "../.."
)

// A user has a directory, and a module proxy that serves the library as it would be published.
type user struct {
	dir, version string
	env          []string
}

func (u user) run(t *testing.T, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir, cmd.Stderr = u.dir, &stderr
	cmd.Env = append(cmd.Environ(), u.env...)
	out, err := cmd.Output()
	require.NoError(t, err, "go %v: %s%s", args, out, &stderr)
	return strings.TrimSpace(string(out))
}

// newUser publishes the working tree. Other modules come from the module cache, so that
// nothing is compiled twice and no server is asked about the library.
func newUser(t *testing.T) user {
	maintainer := user{dir: root}
	maintainer.run(t, "mod", "tidy", "-diff") // these two fill the cache
	maintainer.run(t, "list", "-m", "all")
	cache, proxy := maintainer.run(t, "env", "GOMODCACHE"), t.TempDir()
	u := user{dir: t.TempDir(), version: fmt.Sprint("v0.0.", time.Now().UnixNano()), env: []string{
		fmt.Sprintf("GOPROXY=file://%s,file://%s/cache/download", proxy, cache),
		"GONOPROXY=none", "GOSUMDB=off", "GOWORK=off", "GOFLAGS=-modcacherw",
	}}

	versions := filepath.Join(proxy, library, "@v")
	require.NoError(t, os.MkdirAll(versions, 0o700))
	for name, text := range map[string]string{
		"list":              u.version,
		u.version + ".info": fmt.Sprintf(`{"Version":%q}`, u.version),
		u.version + ".mod":  read(root, "go.mod"),
	} {
		require.NoError(t, os.WriteFile(filepath.Join(versions, name), []byte(text), 0o600))
	}
	archive := must(os.Create(filepath.Join(versions, u.version+".zip")))
	defer archive.Close()
	require.NoError(t, zip.CreateFromDir(archive, module.Version{Path: library, Version: u.version}, root))

	t.Cleanup(func() {
		cached := filepath.Join(cache, "cache/download", library, "@v")
		downloads := must(filepath.Glob(filepath.Join(cached, u.version+".*")))
		for _, path := range append(downloads, filepath.Join(cached, "list"), filepath.Join(cache, library+"@"+u.version)) {
			assert.NoError(t, os.RemoveAll(path))
		}
	})
	return u
}

func read(path ...string) string { return string(must(os.ReadFile(filepath.Join(path...)))) }

// firstGoBlock returns the first Go code of a page of the manual.
func firstGoBlock(page string) []byte {
	return []byte(regexp.MustCompile("(?s)```go\n(.*?)```").FindStringSubmatch(read(root, page))[1])
}

func TestPublishedModule(t *testing.T) {
	t.Parallel()
	u := newUser(t)
	u.run(t, "mod", "init", "example.com/app")
	require.NoError(t, os.WriteFile(filepath.Join(u.dir, "main.go"), firstGoBlock("README.md"), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(u.dir, "main_test.go"), firstGoBlock("docs/testing.md"), 0o600))
	u.run(t, "get", library+"/client@"+u.version)
	u.run(t, "mod", "tidy")

	t.Run("brings no etcd server and no otelgrpc", func(t *testing.T) {
		goMod, buildList := read(u.dir, "go.mod"), u.run(t, "list", "-e", "-m", "all") // -e: the cache lacks the dates of unused modules
		require.Contains(t, buildList, library+" "+u.version)
		for _, heavy := range []string{"go.etcd.io/etcd/server", "otelgrpc"} {
			assert.NotContains(t, goMod, heavy)
			assert.NotContains(t, buildList, heavy)
		}
		assert.NotContains(t, read(root, "go.mod"), "go.opentelemetry.io")
	})
	t.Run("brings the versions that the README names", func(t *testing.T) {
		names := map[string]string{"go.etcd.io/etcd/client/v3": "clientv3", "google.golang.org/grpc": "gRPC"}
		for _, r := range must(modfile.Parse("go.mod", []byte(read(u.dir, "go.mod")), nil)).Require {
			if name, ok := names[r.Mod.Path]; ok {
				assert.Contains(t, read(root, "README.md"), name+" "+strings.TrimPrefix(r.Mod.Version, "v"))
				delete(names, r.Mod.Path)
			}
		}
		assert.Empty(t, names, "not required at all")
	})
	t.Run("passes the manual's test", func(t *testing.T) {
		assert.Contains(t, u.run(t, "test", "-v", "."), "--- PASS: TestReadsSurviveAFrozenMember")
	})
	for example, tc := range map[string]struct{ args, prints string }{
		"failover": {"-faults=follower-frozen -hold=500ms", `(?m)^follower-frozen .* clientv3 .*\n +Outrigger +\d+`},
		"fencing":  {"-duration=4s", `(?m)^ +lock( +\d+){3} +0$`},
	} {
		t.Run("runs "+example, func(t *testing.T) {
			t.Parallel()
			outside := user{dir: t.TempDir(), env: u.env}
			args := append([]string{"run", library + "/examples/" + example + "@" + u.version}, strings.Fields(tc.args)...)
			assert.Regexp(t, tc.prints, outside.run(t, args...))
		})
	}
}
