package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// Backup stops all members, copies their data for [Cluster.Restore], and starts them again.
func (c *Cluster) Backup(ctx context.Context) error {
	return c.whileDown(ctx, "back up", func(dir string) error {
		if err := os.RemoveAll(dir + backupSuffix); err != nil {
			return err
		}
		return os.CopyFS(dir+backupSuffix, os.DirFS(dir))
	})
}

// Restore takes the cluster back to its last backup, which it uses up. The cluster
// keeps its ID and loses the history since.
func (c *Cluster) Restore(ctx context.Context) error {
	return c.whileDown(ctx, "restore", func(dir string) error {
		if _, err := os.Stat(dir + backupSuffix); err != nil {
			return err
		}
		return errors.Join(os.RemoveAll(dir), os.Rename(dir+backupSuffix, dir))
	})
}

// Recreate replaces the cluster with an empty one that has the same endpoints and another ID.
func (c *Cluster) Recreate(ctx context.Context) error {
	c.generation.Add(1)
	c.token.Store(nil)
	return c.whileDown(ctx, "recreate", os.RemoveAll)
}

// Wipe restarts the member with no data, as a cluster of one with another ID. The
// others still count it as a member that is down.
func (m *Member) Wipe(ctx context.Context) error {
	_ = m.Kill()
	m.mu.Lock()
	m.wiped = true
	m.mu.Unlock()
	if err := os.RemoveAll(m.dataDir()); err != nil {
		return fmt.Errorf("wipe %s: %w", m, err)
	}
	if err := m.launch("new"); err != nil {
		return err
	}
	return m.openEndpoint(ctx)
}

const backupSuffix = ".backup"

func (m *Member) dataDir() string { return filepath.Join(m.cluster.workspace.dir, m.Name) }

// whileDown edits each member's data directory while none runs.
func (c *Cluster) whileDown(ctx context.Context, verb string, edit func(dir string) error) error {
	members := c.Members()
	for _, m := range members {
		_ = m.Kill()
	}
	for _, m := range members {
		if err := edit(m.dataDir()); err != nil {
			return fmt.Errorf("%s %s: %w", verb, m, err)
		}
	}
	if err := c.launchAll(ctx); err != nil {
		return err
	}
	return c.WaitHealthy(ctx)
}
