package etcdtest

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/outrigger/outrigger/internal/wait"
)

// DefaultRelease is the etcd that runs unless another is chosen. This package pins the
// checksum of every module in it.
const DefaultRelease = "3.7.5"

const serverModule = "go.etcd.io/etcd/server/v3"

// The module that builds DefaultRelease. Its files have other names because a directory
// with a go.mod is left out of the module that users download.
var (
	//go:embed etcd.mod
	pinnedMod string
	//go:embed etcd.sum
	pinnedSum string
)

// Build returns the path of an etcd binary, which it builds with the go command unless
// [os.UserCacheDir] has it already. The release is 3.5.0 or later; [DefaultRelease] if empty.
// The flags go to "go build", and are part of the cache key. GOFLAGS, GOWORK, GOOS and GOARCH
// have no effect. Any number of programs may call it at once: one builds, and the rest wait.
func Build(ctx context.Context, release string, flags ...string) (path string, err error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("find a directory to cache etcd in: %w", err)
	}
	return buildIn(ctx, filepath.Join(cache, "outrigger"), release, flags...)
}

func buildIn(ctx context.Context, cache, release string, flags ...string) (string, error) {
	b, err := newBuild(release, flags)
	if err != nil {
		return "", err
	}
	path := filepath.Join(cache, b.key(), "etcd")
	if err := b.ensure(ctx, path); err != nil {
		return "", fmt.Errorf("build etcd %s: %w", b.release, err)
	}
	return path, nil
}

// A build is all that decides what is in a binary.
type build struct {
	release, mod, sum string
	flags             []string
}

func newBuild(release string, flags []string) (build, error) {
	b := build{release: strings.TrimPrefix(cmp.Or(release, DefaultRelease), "v")}
	switch {
	case b.release == DefaultRelease:
		b.mod, b.sum, b.flags = pinnedMod, pinnedSum, []string{"-mod=readonly"}
	case regexp.MustCompile(`^3\.[0-4](\.|$)`).MatchString(b.release):
		return b, fmt.Errorf("etcd %s cannot be built as a Go module: give the path of a binary, in Config.Binary or %s", b.release, BinaryEnv)
	case regexp.MustCompile(`^3\.\d+\.\d+(-[a-z0-9.]+)?$`).MatchString(b.release):
		b.mod, b.flags = fmt.Sprintf("module etcd\ngo 1.27.0\nrequire %s v%s\n", serverModule, b.release), []string{"-mod=mod"}
	default:
		return b, fmt.Errorf("etcd release %q is not a full version such as %s", release, DefaultRelease)
	}
	// Without -trimpath, what the caller has compiled already is used again.
	b.flags = slices.Concat(b.flags, []string{"-buildvcs=false", "-ldflags=-s -w"}, flags)
	return b, nil
}

func (b build) key() string {
	digest := sha256.Sum256(fmt.Appendf(nil, "%q %q %q", b.mod, b.sum, b.flags))
	return fmt.Sprintf("etcd-%s-%s-%s-%x", b.release, runtime.GOOS, runtime.GOARCH, digest[:6])
}

// ensure builds the binary at path, unless it is there or another caller builds it meanwhile.
func (b build) ensure(ctx context.Context, path string) error {
	if exists(path) {
		return nil
	}
	dir := filepath.Dir(path)
	lock, err := lockDir(ctx, dir)
	if err != nil {
		return err
	}
	defer lock.Close()
	if exists(path) {
		return nil
	}
	fmt.Fprintf(os.Stderr, "etcdtest: building etcd %s in %s; this is done once, and can take a few minutes\n", b.release, dir)
	w, err := newWorkspace(dir)
	if err != nil {
		return err
	}
	defer w.close()
	if err := b.compile(ctx, w); err != nil {
		return err
	}
	return os.Rename(filepath.Join(w.dir, "etcd"), path) // so that nobody sees half a binary
}

func (b build) compile(ctx context.Context, w *workspace) error {
	for name, text := range map[string]string{"go.mod": b.mod, "go.sum": b.sum} {
		if err := os.WriteFile(filepath.Join(w.dir, name), []byte(text), 0o600); err != nil {
			return err
		}
	}
	// An empty value would leave what "go env -w" has set in force.
	env := []string{"GOFLAGS=-buildvcs=false", "GOWORK=off", "GO111MODULE=on", "GOTMPDIR=" + w.dir}
	hostArch, err := runGo(ctx, w, env, "env", "GOHOSTARCH")
	if err != nil {
		return err
	}
	env = append(env, "GOOS="+runtime.GOOS, "GOARCH="+hostArch)
	_, err = runGo(ctx, w, env, slices.Concat([]string{"build"}, b.flags, []string{"-o", "etcd", serverModule})...)
	return err
}

func runGo(ctx context.Context, w *workspace, env []string, args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = w.dir, &stdout, &stderr
	cmd.Env = append(cmd.Environ(), env...)
	cmd.SysProcAttr = w.group()
	cmd.WaitDelay = time.Second // a compiler may hold the pipes until the workspace closes
	switch err := cmd.Run(); {
	case err == nil:
		return strings.TrimSpace(stdout.String()), nil
	case ctx.Err() != nil:
		return "", ctx.Err()
	case errors.Is(err, exec.ErrNotFound):
		return "", fmt.Errorf("%w; install Go, or set %s to the path of an etcd binary", err, BinaryEnv)
	default:
		return "", fmt.Errorf("go %s: %w\n%s", args[0], err, bytes.TrimSpace(stderr.Bytes()))
	}
}

// lockDir creates dir and locks it, until the file is closed or this process ends.
func lockDir(ctx context.Context, dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	file, err := os.Create(filepath.Join(dir, "lock"))
	if err != nil {
		return nil, err
	}
	for first := true; ; first = false {
		err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
		if err == nil {
			return file, nil
		}
		if errors.Is(err, syscall.EWOULDBLOCK) {
			if first {
				fmt.Fprintf(os.Stderr, "etcdtest: waiting for another build in %s\n", dir)
			}
			err = wait.For(ctx, 100*time.Millisecond)
		}
		if err != nil {
			file.Close()
			return nil, fmt.Errorf("lock %s: %w", dir, err)
		}
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
