package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
	"testing"
)

// freezeAndWait starts a frozen member, says where it is, and never cleans up.
func freezeAndWait() {
	c, err := Start(context.Background(), Config{Size: 1})
	if err != nil {
		log.Fatal(err)
	}
	m := c.Members()[0]
	if err := m.Freeze(); err != nil {
		log.Fatal(err)
	}
	// This one has no parent-death signal, as on macOS, and outlasts the kernel's SIGHUP.
	signal.Ignore(syscall.SIGHUP)
	sleeper := exec.Command("sleep", "600")
	sleeper.SysProcAttr = c.workspace.group()
	if err := sleeper.Start(); err != nil {
		log.Fatal(err)
	}
	if err := sleeper.Process.Signal(syscall.SIGSTOP); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d %d %d %d %q\n", m.process.Pid, sleeper.Process.Pid, c.workspace.killer.Process.Pid, c.workspace.remover.Process.Pid, c.workspace.dir)
	_, _ = io.Copy(io.Discard, os.Stdin)
	c.Close()
	os.Exit(1)
}

// ended counts a zombie as ended, since a container's init may never collect it.
func ended(pid int) bool {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return syscall.Kill(pid, 0) != nil || strings.Contains(string(stat), ") Z ")
}

func TestNoChildSurvivesItsParent(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		name       string
		signal     syscall.Signal
		killShells bool
	}{
		{"Ctrl-C", syscall.SIGINT, false},
		{"SIGKILL", syscall.SIGKILL, false},
		{"SIGKILL of the shells too", syscall.SIGKILL, true},
	} {
		t.Run(tc.name, func(t *testing.T) {
			if tc.killShells && runtime.GOOS != "linux" {
				t.Skip("needs the parent-death signal")
			}
			if signal.Ignored(tc.signal) {
				t.Skip("the signal is ignored here, as in a shell's background job")
			}
			parent := child(t, "freeze")
			parent.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
			parent.Stderr = os.Stderr
			stdin, err := parent.StdinPipe()
			must(t, err)
			stdout, err := parent.StdoutPipe()
			must(t, err)
			must(t, parent.Start())
			defer func() { _ = parent.Wait() }()
			defer stdin.Close()

			var member, sleeper, killer, remover int
			var dir string
			_, err = fmt.Fscanf(stdout, "%d %d %d %d %q\n", &member, &sleeper, &killer, &remover, &dir)
			must(t, err)
			defer os.RemoveAll(dir)
			if tc.killShells {
				must(t, syscall.Kill(remover, syscall.SIGKILL))
				must(t, syscall.Kill(killer, syscall.SIGKILL))
				must(t, syscall.Kill(sleeper, syscall.SIGKILL))
			}
			must(t, syscall.Kill(-parent.Process.Pid, tc.signal)) // the whole group, as a terminal does
			eventually(t, "clean up", func(context.Context) error {
				if !ended(member) || !ended(sleeper) || !ended(killer) || !ended(remover) {
					return errors.New("a child is alive")
				}
				if _, err := os.Stat(dir); err == nil && !tc.killShells {
					return errors.New("the data is still there")
				}
				return nil
			})
		})
	}
}
