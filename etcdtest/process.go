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

// A launcher starts etcd processes, and owns the directory they write to.
type launcher struct {
	binary string
	linked bool // binary is this executable
	dir    string
	reaper *reaper
}

func newLauncher() (*launcher, error) {
	if os.Getenv(roleEnv) != "" {
		return nil, errors.New("call cluster.Main first in main or TestMain")
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	l := &launcher{binary: self, linked: true}
	parent := os.TempDir()
	if path := os.Getenv(BinaryEnv); path != "" {
		if l.binary, err = exec.LookPath(path); err != nil {
			return nil, fmt.Errorf("%s: %w", BinaryEnv, err)
		}
		l.linked = false
		// Other builds may lack --unsafe-no-fsync, or skip the WAL flush with it.
		if hasRoom("/dev/shm") {
			parent = "/dev/shm"
		}
	}
	if l.dir, err = os.MkdirTemp(parent, "outrigger-cluster-"); err != nil {
		return nil, err
	}
	if l.reaper, err = startReaper(self, l.dir); err != nil {
		os.RemoveAll(l.dir)
		return nil, err
	}
	return l, nil
}

// hasRoom tells whether dir can hold a few clusters. Each member reserves
// 128 MB of WAL, twice the size of a container's default /dev/shm.
func hasRoom(dir string) bool {
	var fs syscall.Statfs_t
	return syscall.Statfs(dir, &fs) == nil && fs.Bavail*uint64(fs.Bsize) > 4<<30
}

func (l *launcher) close() error {
	l.reaper.close()
	return os.RemoveAll(l.dir)
}

// A process is one run of etcd.
type process struct {
	*os.Process
	logPath string
	exited  chan struct{}
}

// start runs etcd with its output appended to name.log.
func (l *launcher) start(name string, args []string, env ...string) (*process, error) {
	p := &process{logPath: filepath.Join(l.dir, name+".log"), exited: make(chan struct{})}
	log, err := os.OpenFile(p.logPath, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()

	cmd := exec.Command(l.binary, args...)
	cmd.Env = slices.Concat(slices.DeleteFunc(os.Environ(), steersEtcd), env, []string{roleEnv + "=" + roleEtcd})
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = childAttributes()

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
		l.reaper.watch(p.Pid)
		started <- nil
		_ = cmd.Wait()
		l.reaper.forget(p.Pid)
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// steersEtcd tells whether an environment entry would override etcd's flags or
// route its peer traffic around the relays.
func steersEtcd(entry string) bool {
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
	return fmt.Errorf("%w; its log:\n%s", errExited, text)
}
