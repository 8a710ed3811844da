package etcdtest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
)

// dataParent returns where the members' data goes: in memory, if they would wait for a disk.
func (b etcdBinary) dataParent() string {
	if !b.canSkipFsync && hasRoom("/dev/shm") {
		return "/dev/shm"
	}
	return os.TempDir()
}

// hasRoom tells whether dir can hold a few clusters. Each member reserves
// 128 MB of WAL, twice the size of a container's default /dev/shm.
func hasRoom(dir string) bool {
	var fs syscall.Statfs_t
	return syscall.Statfs(dir, &fs) == nil && fs.Bavail*uint64(fs.Bsize) > 4<<30
}

// A process is one run of etcd.
type process struct {
	*os.Process
	logPath string
	exited  chan struct{}
	state   *os.ProcessState // set before exited is closed
}

// startProcess runs etcd with its output appended to name.log.
func (c *Cluster) startProcess(name string, args []string, env ...string) (*process, error) {
	p := &process{logPath: filepath.Join(c.workspace.dir, name+".log"), exited: make(chan struct{})}
	log, err := os.OpenFile(p.logPath, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()

	cmd := exec.Command(c.etcd.path, args...)
	cmd.Env = append(slices.DeleteFunc(os.Environ(), overridesSetup), env...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = c.workspace.group()
	dieWithParent(cmd.SysProcAttr)

	started := make(chan error)
	go func() {
		// The parent-death signal fires when the forking thread ends, so that
		// thread is kept for as long as the child lives.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(p.exited)
		if err := cmd.Start(); err != nil {
			started <- err
			return
		}
		p.Process = cmd.Process
		started <- nil
		_ = cmd.Wait()
		p.state = cmd.ProcessState
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// overridesSetup tells whether an environment entry would override etcd's flags or
// route its peer traffic around the relays.
func overridesSetup(entry string) bool {
	name, _, _ := strings.Cut(strings.ToUpper(entry), "=")
	return strings.HasPrefix(name, "ETCD_") && name != "ETCD_UNSUPPORTED_ARCH" || strings.HasSuffix(name, "_PROXY")
}

func (p *process) alive() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

func (p *process) kill() {
	_ = p.Kill() // fails only if the process has ended
	<-p.exited
}

func (p *process) freeze() error {
	if err := p.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	awaitStopped(p.Pid)
	return nil
}

func (p *process) thaw() error { return p.Signal(syscall.SIGCONT) }

func (p *process) log() string {
	text, _ := os.ReadFile(p.logPath)
	return string(text)
}

// lostSnapshot reports a crash of etcd's own that [ShortLog] can provoke: a second snapshot
// arrives and deletes the file of the first before that is opened. A restart uses the second.
func (p *process) lostSnapshot() bool {
	return !p.alive() && strings.Contains(p.log(), "failed to open snapshot backend")
}

// errExited marks a process that ended unasked; waiting for it is pointless.
var errExited = errors.New("etcd exited")

// exitError quotes the log, whose start shows a bad flag and whose end shows a crash.
func (p *process) exitError() error {
	const keep = 1000
	text := strings.TrimSpace(p.log())
	if len(text) > 2*keep {
		text = text[:keep] + "\n[...]\n" + text[len(text)-keep:]
	}
	return fmt.Errorf("%w (%v); its log:\n%s", errExited, p.state, text)
}
