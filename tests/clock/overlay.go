package clock

import (
	"crypto/sha256"
	_ "embed"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

//go:embed skew.go.txt
var skewSource string

// Overlay patches a copy of package time, and returns the argument for go's -overlay flag.
// The path follows from the contents, so an etcd that is built with it can be cached.
func Overlay() (string, error) {
	files, err := patchTime()
	if err != nil {
		return "", err
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	digest := sha256.Sum256(fmt.Append(nil, files))
	dir := filepath.Join(cache, "outrigger", fmt.Sprintf("overlay-%x", digest[:6]))
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	replace := map[string]string{}
	for original, text := range files {
		replace[original] = filepath.Join(dir, filepath.Base(original))
		if err := writeWhole(replace[original], []byte(text)); err != nil {
			return "", err
		}
	}
	index, err := json.Marshal(map[string]any{"Replace": replace})
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "overlay.json")
	return path, writeWhole(path, index)
}

// patchTime returns the new text of files in package time, by path.
func patchTime() (map[string]string, error) {
	root, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		return nil, err
	}
	source := filepath.Join(strings.TrimSpace(string(root)), "src", "time")
	files := map[string]string{filepath.Join(source, "skew.go"): skewSource}
	for name, edits := range map[string]map[string]string{
		"time.go":  {":= runtimeNow()": ":= skewedNow()", "runtimeNano()-startNano": "skewedNano()-startNano"},
		"sleep.go": {"runtimeNano() + int64(d)": "runtimeNano() + trueLength(d)"},
		"tick.go":  {"when(d), int64(d)": "when(d), trueLength(d)"},
	} {
		path := filepath.Join(source, name)
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		files[path] = string(text)
		for old, patched := range edits {
			if !strings.Contains(files[path], old) {
				return nil, fmt.Errorf("this Go's time/%s has no %q to patch", name, old)
			}
			files[path] = strings.ReplaceAll(files[path], old, patched)
		}
	}
	return files, nil
}

// writeWhole never shows half a file to a build that is reading it.
func writeWhole(path string, data []byte) error {
	draft := fmt.Sprint(path, ".", os.Getpid())
	if err := os.WriteFile(draft, data, 0o600); err != nil {
		return err
	}
	return os.Rename(draft, path)
}
