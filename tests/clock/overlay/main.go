// Command overlay patches a copy of package time so that package clock can skew it, and
// prints the argument for go's -overlay flag.
package main

import (
	_ "embed"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

//go:embed skew.go.txt
var skew string

func main() {
	path, err := write()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(path)
}

func write() (string, error) {
	root, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		return "", err
	}
	source := filepath.Join(strings.TrimSpace(string(root)), "src", "time")
	files := map[string]string{"skew.go": skew}
	for name, edits := range map[string]map[string]string{
		"time.go": {
			":= runtimeNow()": ":= skewedNow()", "runtimeNano()-startNano": "skewedNano()-startNano",
		},
		"sleep.go": {"runtimeNano() + int64(d)": "runtimeNano() + trueLength(d)"},
		"tick.go":  {"when(d), int64(d)": "when(d), trueLength(d)"},
	} {
		text, err := os.ReadFile(filepath.Join(source, name))
		if err != nil {
			return "", err
		}
		files[name] = string(text)
		for old, patched := range edits {
			if !strings.Contains(files[name], old) {
				return "", fmt.Errorf("this Go's time/%s has no %q to patch", name, old)
			}
			files[name] = strings.ReplaceAll(files[name], old, patched)
		}
	}

	dir, err := os.MkdirTemp("", "outrigger-overlay-")
	if err != nil {
		return "", err
	}
	replace := map[string]string{}
	for name, text := range files {
		replace[filepath.Join(source, name)] = filepath.Join(dir, name)
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			return "", err
		}
	}
	index, err := json.Marshal(map[string]any{"Replace": replace})
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "overlay.json")
	return path, os.WriteFile(path, index, 0o600)
}
