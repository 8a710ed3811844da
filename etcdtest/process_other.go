//go:build !linux

package etcdtest

import "syscall"

// childAttributes keeps Ctrl-C for the parent to handle. There is no
// parent-death signal here, so orphans are left to the reaper.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true}
}

// awaitStopped cannot wait here without racing exec.Cmd.Wait for the child's status.
func awaitStopped(int) {}
