package main

import (
	"io"
	"regexp"
	"strings"
	"testing"
)

func TestOptionsTolerateUntidyLists(t *testing.T) {
	opts, err := parseOptions([]string{"-faults", " Leader-Killed ,, follower-mute,", "-clients", "ALL"}, io.Discard)
	if err != nil || len(opts.faults) != 2 || opts.faults[0].Name != "leader-killed" || len(opts.contenders) != len(contenders()) {
		t.Errorf("got %+v, %v", opts, err)
	}
}

func TestOptionsNameWhatIsWrong(t *testing.T) {
	for arg, want := range map[string]string{
		"-faults=leader-bored": `"leader-bored"`,
		"-faults= , ":          "no name given",
		"-clients=jetcd":       `"jetcd"`,
		"-hold=0":              "positive",
		"-hold=soon":           `"soon"`,
		"leader-killed":        "unexpected argument",
	} {
		if _, err := parseOptions([]string{arg}, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %s", arg, err, want)
		}
	}
}

func TestPipedDemoEndsWithATable(t *testing.T) {
	opts, err := parseOptions([]string{"-faults=follower-frozen", "-hold=500ms"}, io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	if err := runDemo(t.Context(), opts, &out); err != nil {
		t.Fatal(err)
	}
	table := regexp.MustCompile(`(?m)^follower-frozen .* clientv3 +\d+ .*\n +Outrigger +\d+ +0 .*s +\d+\n`)
	if text := out.String(); !table.MatchString(text) || strings.Contains(text, "\x1b") {
		t.Errorf("want plain text with a table, got:\n%s", text)
	}
}
