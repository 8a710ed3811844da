package backlog

import (
	"context"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// history is a watcher over one key, whose revisions count from 1. Like clientv3, it never waits for a reader.
type history struct {
	clientv3.Watcher
	value []byte

	mu      sync.Mutex
	last    int64
	watches map[chan clientv3.WatchResponse]bool // to whether it wants events
}

func newHistory() *history {
	return &history{value: make([]byte, 1<<20), watches: map[chan clientv3.WatchResponse]bool{}}
}

func (h *history) event(revision int64) clientv3.WatchResponse {
	return clientv3.WatchResponse{Events: []*clientv3.Event{{Kv: &mvccpb.KeyValue{ModRevision: revision, Value: h.value}}}}
}

func (h *history) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	h.mu.Lock()
	defer h.mu.Unlock()
	op, ch := clientv3.OpWatch(key, opts...), make(chan clientv3.WatchResponse, 2000)
	ch <- clientv3.WatchResponse{Created: true}
	for revision := op.Rev(); revision > 0 && revision <= h.last; revision++ {
		ch <- h.event(revision)
	}
	h.watches[ch] = !op.IsFilterPut()
	context.AfterFunc(ctx, func() { h.end(func(other chan clientv3.WatchResponse) bool { return other == ch }) })
	return ch
}

func (h *history) end(which func(chan clientv3.WatchResponse) bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for ch := range h.watches {
		if which(ch) {
			delete(h.watches, ch)
			close(ch)
		}
	}
}

func (h *history) Close() error {
	h.end(func(chan clientv3.WatchResponse) bool { return true })
	return nil
}

func (h *history) put(n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for range n {
		h.last++
		for ch, wantsEvents := range h.watches {
			if wantsEvents {
				ch <- h.event(h.last)
			}
		}
	}
}

func TestReadersOfAnyPaceGetEachEventOnceInBoundedMemory(t *testing.T) {
	for seed := range uint64(30) {
		synctest.Test(t, func(t *testing.T) {
			random, h := rand.New(rand.NewPCG(seed, 0)), newHistory()
			w, _ := Limit(h).(*watcher)
			watches, read := make([]clientv3.WatchChan, 4), make([]int64, 4)
			for i := range watches {
				watches[i] = w.Watch(t.Context(), "k")
				require.True(t, (<-watches[i]).Created)
			}
			readUpTo := func(i int, revision int64) {
				for read[i] < min(revision, h.last) {
					read[i]++
					resp := <-watches[i]
					require.Len(t, resp.Events, 1, "seed %d", seed)
					require.Equal(t, read[i], resp.Events[0].Kv.ModRevision, "seed %d", seed)
				}
			}
			for range 30 {
				h.put(random.IntN(50))
				i := random.IntN(len(watches))
				readUpTo(i, read[i]+random.Int64N(150))
				if random.IntN(2) == 0 {
					synctest.Wait()
				}
				require.Less(t, w.total.Load(), int64(maxTotal+(len(watches)+1)*len(h.value)), "seed %d", seed)
			}
			for i := range watches {
				readUpTo(i, h.last)
			}
			require.NoError(t, w.Close())
			assert.Zero(t, w.total.Load())
		})
	}
}

func TestAnErrorDuringAPauseFollowsTheBacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHistory()
		watch := Limit(h).Watch(t.Context(), "k")
		h.put(100)
		synctest.Wait()
		h.end(func(ch chan clientv3.WatchResponse) bool {
			ch <- clientv3.WatchResponse{Canceled: true, CancelReason: "restored"}
			return true
		})
		var responses []clientv3.WatchResponse
		for resp := range watch {
			responses = append(responses, resp)
		}
		assert.Len(t, responses, 1+31+1, "created, the backlog and the error")
		assert.ErrorContains(t, responses[len(responses)-1].Err(), "restored")
	})
}

// The bubble itself fails the test if a goroutine is left.
func TestAPausedWatchEndsWithItsContextOrTheWatcher(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHistory()
		w, _ := Limit(h).(*watcher)
		ctx, cancel := context.WithCancel(t.Context())
		w.Watch(ctx, "k")
		w.Watch(context.WithoutCancel(ctx), "k")
		h.put(100)
		synctest.Wait()
		cancel()
		synctest.Wait()
		assert.Len(t, h.watches, 1)
		require.NoError(t, w.Close())
		assert.Zero(t, w.total.Load())
	})
}

// namespace.NewWatcher is such a reader: it cuts the keys.
func TestAReaderMayChangeItsEvents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHistory()
		w, _ := Limit(h).(*watcher)
		watch := w.Watch(t.Context(), "k")
		<-watch
		for range 100 {
			h.put(10)
			synctest.Wait()
			for range 10 {
				(<-watch).Events[0].Kv.Value = nil
			}
		}
		synctest.Wait()
		assert.Zero(t, w.total.Load())
		require.NoError(t, w.Close())
	})
}
