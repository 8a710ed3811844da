package etcdtest

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
)

// The kernel sends SIGHUP to a group that loses its parent while a process in it is frozen.
const killScript = `trap '' HUP; read -r _; kill -s KILL 0`

// A dying process can still create a file behind rm.
const removeScript = `read -r _; rm -rf "$1" || { sleep 1; rm -rf "$1"; }`

// A workspace is a temporary directory and a process group that end with this process,
// however that comes about.
//
// Two shells see to it. The first leads the group, and kills it when its input ends, which is
// a pipe from this process. The second reads the output of the first, and so removes the
// directory after the kill. Neither is in the terminal's group, so Ctrl-C spares them.
type workspace struct {
	dir             string
	killer, remover *exec.Cmd
	input           io.Closer // the killer's
}

func newWorkspace(parent string) (*workspace, error) {
	dir, err := os.MkdirTemp(parent, "etcdtest-")
	if err != nil {
		return nil, err
	}
	w := &workspace{dir: dir, killer: shell(killScript), remover: shell(removeScript, dir)}
	if err := w.startShells(); err != nil {
		return nil, errors.Join(fmt.Errorf("start the shells that clean up: %w", err), w.close())
	}
	return w, nil
}

func shell(script string, args ...string) *exec.Cmd {
	cmd := exec.Command("/bin/sh", append([]string{"-c", script, "etcdtest"}, args...)...)
	cmd.Env = []string{"PATH=/usr/bin:/bin:" + os.Getenv("PATH")}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return cmd
}

func (w *workspace) startShells() (err error) {
	if w.input, err = w.killer.StdinPipe(); err != nil {
		return err
	}
	if w.remover.Stdin, err = w.killer.StdoutPipe(); err != nil {
		return err
	}
	if err := w.killer.Start(); err != nil {
		return err
	}
	return w.remover.Start()
}

// group returns the attributes that put a child in the workspace's process group.
func (w *workspace) group() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pgid: w.killer.Process.Pid}
}

func (w *workspace) close() error {
	if w.input != nil {
		w.input.Close()
	}
	_, _ = w.killer.Wait(), w.remover.Wait() // the killer ends by its own signal
	return os.RemoveAll(w.dir)
}
