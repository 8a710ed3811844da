package clock

import (
	"context"
	"os"

	"github.com/outrigger/outrigger/etcdtest"
)

// ForMembers returns cfg with an etcd whose clock can be skewed: each member obeys its
// [MemberFile]. A binary that the environment names is left to run as it is.
func ForMembers(ctx context.Context, cfg etcdtest.Config, base string) (etcdtest.Config, error) {
	if os.Getenv(etcdtest.BinaryEnv) != "" {
		return cfg, nil
	}
	overlay, err := Overlay()
	if err != nil {
		return cfg, err
	}
	cfg.Env = func(member string) []string { return []string{Env + "=" + MemberFile(base, member)} }
	cfg.Binary, err = etcdtest.Build(ctx, os.Getenv(etcdtest.ReleaseEnv), "-overlay="+overlay)
	return cfg, err
}

// MemberFile returns the path of the named member's file, beside base.
func MemberFile(base, member string) string { return base + "." + member }
