//go:build !linux

package etcdtest

import "syscall"

// dieWithParent has no parent-death signal to use here, and leaves it to the workspace.
func dieWithParent(*syscall.SysProcAttr) {}

// awaitStopped cannot wait here without racing exec.Cmd.Wait for the child's status.
func awaitStopped(int) {}
