package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outrigger/outrigger/etcdtest"
)

func TestStatusNamesEachCause(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	other := startCluster(t, etcdtest.Config{Size: 1})
	victim := must(c.Follower(t.Context()))
	victim.Isolate()
	// A member that is cut off counts as silent until it has answered something.
	var out string
	for ctx := bounded(t); !strings.Contains(out, "cut off from its peers"); {
		require.NoError(t, ctx.Err(), out)
		out = must(execute(ctx, "status", endpointsFlag(c), "--endpoints", " 127.0.0.1:1/ ,,"+other.Endpoints()[0], "-w", "JSON"))
	}
	var r report
	require.NoError(t, json.Unmarshal([]byte(out), &r))
	assert.True(t, r.Quorum)
	assert.Len(t, r.Endpoints, 5)
	for _, want := range []string{`"role":"leader"`, "connection refused", "answers for cluster"} {
		assert.Contains(t, out, want)
	}

	for _, m := range c.Members() {
		require.NoError(t, m.Kill())
	}
	out, err := execute(t.Context(), "status", endpointsFlag(c))
	require.EqualError(t, err, "no member proves quorum")
	assert.Equal(t, 3, strings.Count(out, "connection refused"), out)
}

func TestStatusWatchFollowsAFaultAndItsEnd(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	ctx, interrupt := context.WithCancel(bounded(t))
	defer interrupt()
	reports, out := io.Pipe()
	root := newRoot()
	root.SetArgs([]string{"status", endpointsFlag(c), "--watch", "-w", "json"})
	root.SetOut(out)
	go func() { out.CloseWithError(root.ExecuteContext(ctx)) }()
	lines := json.NewDecoder(reports)
	await := func(states ...string) {
		for seen := []string{}; !slices.Equal(seen, states); slices.Sort(seen) {
			var r report
			require.NoError(t, lines.Decode(&r), "no report showed %v", states)
			seen = seen[:0]
			for _, e := range r.Endpoints {
				seen = append(seen, e.State)
			}
		}
	}
	await("healthy", "healthy", "healthy")
	must(c.Follower(ctx)).Isolate()
	await("healthy", "healthy", "partitioned")
	require.NoError(t, c.Heal(ctx))
	await("healthy", "healthy", "healthy")
	interrupt()
	_, err := io.Copy(io.Discard, reports)
	require.NoError(t, err, "the exit status")
}

func TestStatusNamesTheWrongCA(t *testing.T) {
	t.Setenv("ETCDCTL_ENDPOINTS", startCluster(t, etcdtest.Config{Size: 1, TLS: true}).Endpoints()[0])
	out, err := execute(t.Context(), "status")
	require.Error(t, err)
	assert.Contains(t, out, "wrong CA")
}

func TestTableKeepsEscapesOffTheTerminal(t *testing.T) {
	var out bytes.Buffer
	require.NoError(t, writeTable(&out, report{Endpoints: []row{{Reason: "valid for \x1b[2J\nevil"}}}))
	assert.Contains(t, out.String(), "valid for ?[2J?evil")
}
