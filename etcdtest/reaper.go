package etcdtest

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"
)

// A reaper is a child that cleans up when its parent is gone, however that
// came about. It learns of the death from the end of its standard input. This
// works without Linux's parent-death signal, and removes the data as well.
type reaper struct {
	cmd  *exec.Cmd
	pipe io.WriteCloser
}

func startReaper(self, dir string) (*reaper, error) {
	// The flag makes a test binary that forgot Main exit rather than run its tests.
	cmd := exec.Command(self, "--reap", dir)
	cmd.Env = append(os.Environ(), roleEnv+"="+roleReaper)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // out of Ctrl-C's reach
	pipe, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return &reaper{cmd: cmd, pipe: pipe}, nil
}

func (r *reaper) watch(pid int) { fmt.Fprintln(r.pipe, pid) }

// forget keeps the reaper from killing a stranger that inherits the ID.
func (r *reaper) forget(pid int) { fmt.Fprintln(r.pipe, -pid) }

func (r *reaper) close() {
	r.pipe.Close()
	_ = r.cmd.Wait()
}

// reap is the body of the reaper process.
func reap(orders io.Reader, dir string) {
	watched := map[int]bool{}
	for lines := bufio.NewScanner(orders); lines.Scan(); {
		switch pid, _ := strconv.Atoi(lines.Text()); {
		case pid > 0:
			watched[pid] = true
		case pid < 0:
			delete(watched, -pid)
		}
	}
	for pid := range watched {
		_ = syscall.Kill(pid, syscall.SIGKILL)
	}
	// A dying member can still create a file behind RemoveAll.
	for try := 0; try < 20 && os.RemoveAll(dir) != nil; try++ {
		time.Sleep(50 * time.Millisecond)
	}
}
