package etcdtest

import (
	"bytes"
	"context"
	"debug/buildinfo"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func buildAndPrint(cache string) {
	path, err := buildIn(context.Background(), cache, "")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(path)
}

// startStuckBuild returns a program whose go command has written half a binary and hangs,
// and the ID of that command's process.
func startStuckBuild(t *testing.T, cache string) (program *exec.Cmd, goPid int) {
	bin := t.TempDir()
	script := "#!/bin/sh\n[ $1 = env ] && exit\necho half >etcd\necho $$ >\"$0.pid\"\nexec sleep 600\n"
	// A file that this process had open for writing could be too busy to run.
	must(t, exec.Command("/bin/sh", "-c", `printf %s "$1" >"$0" && chmod +x "$0"`, filepath.Join(bin, "go"), script).Run())
	program = child(t, "build", cache)
	program.Env = append(program.Env, "PATH="+bin+":"+os.Getenv("PATH"))
	must(t, program.Start())
	t.Cleanup(func() { _ = program.Wait() })
	eventually(t, "begin the build", func(context.Context) error {
		text, _ := os.ReadFile(filepath.Join(bin, "go.pid"))
		_, err := fmt.Sscanln(string(text), &goPid)
		return err
	})
	return program, goPid
}

func TestProgramsShareOneBuildAfterAKilledOne(t *testing.T) {
	t.Parallel()
	cache, elsewhere := t.TempDir(), t.TempDir()
	stuck, goPid := startStuckBuild(t, cache)
	if _, err := buildIn(within(t, 50*time.Millisecond), cache, ""); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("while another program builds: %v, want a timeout", err)
	}
	must(t, stuck.Process.Kill())
	eventually(t, "end the go command", func(context.Context) error {
		if !ended(goPid) {
			return errors.New("it is alive")
		}
		return nil
	})

	work := filepath.Join(elsewhere, "go.work")
	must(t, os.WriteFile(work, []byte("not a workspace"), 0o600))
	var programs [3]*exec.Cmd
	var paths, messages [3]bytes.Buffer
	for i := range programs {
		programs[i] = child(t, "build", cache)
		programs[i].Dir, programs[i].Stdout, programs[i].Stderr = elsewhere, &paths[i], &messages[i]
		programs[i].Env = append(programs[i].Env, "GOWORK="+work, "GOOS=windows", "GOARCH=386", "GO111MODULE=off",
			"GOFLAGS=-race -mod=vendor -modfile=missing.mod -overlay=missing.json")
		must(t, programs[i].Start())
	}
	builds := 0
	for i, program := range programs {
		if err := program.Wait(); err != nil {
			t.Fatalf("%v: %s", err, &messages[i])
		}
		builds += strings.Count(messages[i].String(), "building etcd "+DefaultRelease)
		version, err := exec.Command(paths[i].String(), "--version").Output()
		must(t, err)
		if !bytes.Contains(version, []byte("etcd Version: "+DefaultRelease+"\n")) {
			t.Errorf("built %s", version)
		}
	}
	if builds != 1 {
		t.Errorf("%d programs built etcd, want 1", builds)
	}
	info, err := buildinfo.ReadFile(paths[0].String())
	must(t, err)
	if strings.Contains(info.String(), "-race") {
		t.Error("etcd was built with the caller's -race")
	}
	eventually(t, "leave only the binary and the lock", func(context.Context) error {
		if files, _ := filepath.Glob(filepath.Join(cache, "*", "*")); len(files) != 2 {
			return fmt.Errorf("the cache has %v", files)
		}
		return nil
	})
}

func TestModuleWithAnotherChecksumIsRefused(t *testing.T) {
	t.Parallel()
	b, err := newBuild("", nil)
	must(t, err)
	prefix := serverModule + " v" + DefaultRelease + " h1:"
	_, sum, _ := strings.Cut(b.sum, prefix)
	b.sum = strings.Replace(b.sum, prefix+sum[:8], prefix+"AAAAAAAA", 1)
	mustName(t, b.ensure(t.Context(), filepath.Join(t.TempDir(), "etcd")), "checksum mismatch")
}

func TestFailedBuildNamesItsCause(t *testing.T) {
	t.Setenv("GOPROXY", "off")
	_, err := buildIn(t.Context(), t.TempDir(), "3.99.0")
	mustName(t, err, "build etcd 3.99.0")
	mustName(t, err, "GOPROXY=off")

	_, err = buildIn(t.Context(), os.DevNull, "")
	mustName(t, err, "not a directory")

	t.Setenv("PATH", t.TempDir())
	_, err = buildIn(t.Context(), t.TempDir(), "")
	mustName(t, err, "install Go, or set "+BinaryEnv)
}
