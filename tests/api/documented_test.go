package api

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheProgramUsesEveryDocumentedName(t *testing.T) {
	program, err := os.ReadFile("documented.go")
	require.NoError(t, err)
	// Names with their package, and options in backquotes, which the manual gives without.
	names := regexp.MustCompile(`\b(?:client|balancer|health|resolver|retry|keepalive|lock|metrics)\.[A-Z]\w*|` + "`" + `(With\w+)\(`)
	var found int
	for _, pattern := range []string{"../../*.md", "../../docs/*.md", "../../examples/*/*.go"} {
		files, err := filepath.Glob(pattern)
		require.NoError(t, err)
		for _, file := range files {
			text, err := os.ReadFile(file)
			require.NoError(t, err)
			for _, match := range names.FindAllStringSubmatch(string(text), -1) {
				name := match[0]
				if match[1] != "" {
					name = "client." + match[1]
				}
				found++
				assert.True(t, regexp.MustCompile(regexp.QuoteMeta(name)+`\b`).Match(program), "%s shows %s", file, name)
			}
		}
	}
	assert.Greater(t, found, 50)
}
