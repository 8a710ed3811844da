package etcdtest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// The environment variables that choose the etcd of a [Config] that names none.
const (
	BinaryEnv  = "OUTRIGGER_ETCD"         // as Config.Binary
	ReleaseEnv = "OUTRIGGER_ETCD_RELEASE" // as Config.Release
)

// Config describes a cluster. The zero value is three plaintext members of [DefaultRelease].
type Config struct {
	// Size is the number of members; 3 if zero.
	Size int
	// Release is the etcd to [Build] and run, such as "3.6.18".
	Release string
	// Binary is the path of an etcd to run, 3.4 or later, in place of a Release.
	Binary string
	// TLS serves clients over TLS, with one CA and a certificate per member.
	TLS bool
	// ClientCertAuth makes members demand a client certificate. It implies TLS.
	ClientCertAuth bool
	// JWT, if set, makes auth tokens JWTs that last this long, in place of simple tokens.
	JWT time.Duration
	// Flags go last on each member's command line, so they override defaults.
	Flags []string
	// Env, if set, returns "NAME=value" entries to add to the environment of the named member.
	Env func(member string) []string
}

func (cfg Config) validate() error {
	switch {
	case cfg.Size < 0:
		return fmt.Errorf("size %d is negative", cfg.Size)
	case cfg.JWT < 0:
		return fmt.Errorf("JWT lifetime %v is negative", cfg.JWT)
	}
	return nil
}

// An etcdBinary is the program that members run.
type etcdBinary struct {
	path string
	// canSkipFsync is whether it is known to have --unsafe-no-fsync, and to flush its WAL to
	// the kernel all the same, so that SIGKILL loses nothing.
	canSkipFsync bool
}

// binary finds or builds the etcd that cfg, or else the environment, asks for.
func (cfg Config) binary(ctx context.Context) (etcdBinary, error) {
	path, release := cfg.Binary, cfg.Release
	pathSource, releaseSource := "Config.Binary", "Config.Release"
	if path == "" && release == "" {
		path, release = os.Getenv(BinaryEnv), os.Getenv(ReleaseEnv)
		pathSource, releaseSource = BinaryEnv, ReleaseEnv
	}
	if path == "" {
		path, err := Build(ctx, release)
		if err != nil && release != "" {
			err = fmt.Errorf("%s: %w", releaseSource, err)
		}
		return etcdBinary{path, release == "" || strings.TrimPrefix(release, "v") == DefaultRelease}, err
	}
	if release != "" {
		return etcdBinary{}, fmt.Errorf("set %s or %s, not both", pathSource, releaseSource)
	}
	path, err := exec.LookPath(path)
	if err != nil {
		return etcdBinary{}, fmt.Errorf("%s: %w", pathSource, err)
	}
	path, err = filepath.Abs(path) // a test may change directory before a restart
	return etcdBinary{path: path}, err
}
