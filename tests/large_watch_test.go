package tests

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
)

func TestEventsAboveTheReceiveLimitArrive(t *testing.T) {
	t.Parallel()
	reserve(t, heavy)
	c := startCluster(t, etcdtest.Config{Size: 1})
	cfg := configFor(c)
	cfg.MaxCallRecvMsgSize = 4 << 20
	cli := connect(t, cfg)
	var revisions []int64
	for i := range 12 {
		revisions = append(revisions, must(cli.Put(bounded(t), fmt.Sprint("k/", i), strings.Repeat("x", 512<<10))).Header.Revision)
	}
	opts := []clientv3.OpOption{clientv3.WithPrefix(), clientv3.WithPrevKV(), clientv3.WithRev(revisions[0])}
	require.ErrorContains(t, expectEnd(t, openStock(t, cfg).Watch(t.Context(), "k/", opts...)), "larger than max")
	watch := cli.Watch(t.Context(), "k/", opts...)
	expectEvents(t, watch, revisions...)

	deleted := must(cli.Delete(bounded(t), "k/", clientv3.WithPrefix())).Header.Revision
	resp := nextReply(t, watch)
	require.Len(t, resp.Events, 12, "one revision, in one reply")
	assert.Equal(t, deleted, resp.Events[11].Kv.ModRevision)
	assert.Len(t, resp.Events[0].PrevKv.Value, 512<<10)
}

// It measures the heap, and so runs alone.
func TestAnUnreadWatchTakesBoundedMemory(t *testing.T) {
	c := startCluster(t, etcdtest.Config{Size: 1})
	cli := connect(t, clientv3.Config{Endpoints: []string{c.Members()[0].DirectEndpoint()}})
	heap := func() int {
		runtime.GC()
		runtime.GC() // empties the pools of buffers
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	late, never := cli.Watch(t.Context(), "k"), cli.Watch(t.Context(), "k")
	marker := cli.Watch(t.Context(), "marker")
	before, value := heap(), strings.Repeat("x", 1<<20)
	var revisions []int64
	for range 150 { // for each of two watches
		revisions = append(revisions, must(cli.Put(bounded(t), "k", value)).Header.Revision)
	}
	expectEvents(t, marker, write(t, cli, "marker", 1)...)
	assert.Less(t, heap()-before, 64<<20)

	expectEvents(t, late, revisions...)
	expectEvents(t, late, write(t, cli, "k", 2)...)

	must(cli.Compact(bounded(t), revisions[149]))
	var got []int64
	resp := nextReply(t, never)
	for ; resp.Err() == nil; resp = nextReply(t, never) {
		for _, e := range resp.Events {
			got = append(got, e.Kv.ModRevision)
		}
	}
	assert.Equal(t, rpctypes.ErrCompacted, resp.Err())
	assert.Equal(t, revisions[:len(got)], got)
}

// A watch that starts exactly at the compacted revision gets no previous value, and from old servers no deletion.
func TestACompactionAtAPausedWatchsNextEventIsNotSilent(t *testing.T) {
	withBothClients(t, func(t *testing.T, connect func(clientv3.Config) *clientv3.Client) {
		c := startCluster(t, etcdtest.Config{Size: 1})
		cli := connect(clientv3.Config{Endpoints: []string{c.Members()[0].DirectEndpoint()}})
		for i := range 33 {
			must(cli.Put(bounded(t), fmt.Sprint("k/", i), strings.Repeat("x", 1<<20)))
		}
		watch, marker := cli.Watch(t.Context(), "k/", clientv3.WithPrefix(), clientv3.WithPrevKV()), cli.Watch(t.Context(), "marker")
		early := write(t, cli, "k/small", 3)
		deleted := must(cli.Delete(bounded(t), "k/", clientv3.WithPrefix())).Header.Revision
		expectEvents(t, marker, write(t, cli, "marker", 1)...)
		must(cli.Compact(bounded(t), deleted, clientv3.WithCompactPhysical()))

		expectEvents(t, watch, early...)
		resp := nextReply(t, watch)
		if resp.Err() != nil {
			require.Equal(t, rpctypes.ErrCompacted, resp.Err())
			return
		}
		require.Len(t, resp.Events, 34)
		assert.NotNil(t, resp.Events[0].PrevKv)
	})
}
