package etcdtest

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// childAttributes keeps Ctrl-C for the parent to handle, and has the kernel
// kill the child with the parent, even if the reaper is killed too.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}

// awaitStopped returns once every thread of a child sent SIGSTOP has stopped.
func awaitStopped(pid int) {
	var info unix.Siginfo
	for unix.Waitid(unix.P_PID, pid, &info, unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil) == unix.EINTR {
	}
}
