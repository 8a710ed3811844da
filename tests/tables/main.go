// Command tables writes the manual's page on methods and errors, and a gRPC service
// config, from the tables that the library runs on.
package main

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"log"
	"os"
	"path/filepath"
	"strings"
	"text/template"

	"github.com/outrigger/outrigger/internal/rpc"
)

//go:generate go run . ../../docs

//go:embed errors.md.tmpl
var page string

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: tables DIRECTORY")
	}
	files, err := generate()
	if err != nil {
		log.Fatal(err)
	}
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(os.Args[1], name), content, 0o644); err != nil {
			log.Fatal(err)
		}
	}
}

func generate() (map[string][]byte, error) {
	var text bytes.Buffer
	tables := map[string]any{"Methods": rpc.Methods(), "Rules": rpc.Rules()}
	if err := template.Must(template.New("page").Parse(page)).Execute(&text, tables); err != nil {
		return nil, err
	}
	config, err := json.MarshalIndent(serviceConfig(), "", "  ")
	return map[string][]byte{"errors.md": text.Bytes(), "service-config.json": append(config, '\n')}, err
}

// serviceConfig covers the methods that are safe to repeat whatever the request and the
// error, since gRPC's retry policy sees only the method and the status code.
func serviceConfig() map[string]any {
	var names []map[string]string
	for _, m := range rpc.Methods() {
		if m.Kind == rpc.Read || m.Kind == rpc.Repeatable || m.Kind == rpc.Restarted {
			service, method, _ := strings.Cut(strings.TrimPrefix(m.Name, "/"), "/")
			names = append(names, map[string]string{"service": service, "method": method})
		}
	}
	return map[string]any{
		"loadBalancingConfig": []any{map[string]any{"round_robin": struct{}{}}},
		"methodConfig": []any{map[string]any{
			"name": names,
			"retryPolicy": map[string]any{
				"maxAttempts": 5, "initialBackoff": "0.025s", "maxBackoff": "1s", "backoffMultiplier": 2,
				"retryableStatusCodes": []string{"UNAVAILABLE"},
			},
		}},
		"retryThrottling": map[string]any{"maxTokens": 50, "tokenRatio": 0.1},
	}
}
