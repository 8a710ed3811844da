package batch

import (
	"cmp"
	"time"

	"github.com/outrigger/outrigger/internal/timing"
)

const (
	// maxBatchOps is etcd's default --max-txn-ops, less the two that a receipt takes.
	maxBatchOps = 126
	// maxBatchBytes bounds a batch's request, and its reply going by the size of recent ones.
	maxBatchBytes = 512 << 10
	// minBatchOps is the least that must fit for a batch to be worth the wait.
	minBatchOps = 8
)

// profile is what has been seen of one kind of call.
type profile struct {
	// usual is the recent duration of a request, or 0.
	usual time.Duration
	// replySize is an estimate for one operation, which rises at once and falls slowly.
	replySize int
	// serverLimit is lowered when the server refuses a batch for its length.
	serverLimit int
	// pause is how long batches were last left off for, after a refusal.
	pause       time.Duration
	pausedUntil time.Time
}

func (p *profile) limit() int { return min(p.serverLimit, maxBatchBytes/max(p.replySize, 1)) }

func (p *profile) worthwhile(now time.Time) bool {
	return !now.Before(p.pausedUntil) && p.limit() >= max(min(minBatchOps, p.serverLimit), 2)
}

func (b *batcher) observe(k kind, sent time.Time, took time.Duration, size int) {
	p := &b.profiles[k]
	p.usual = max(cmp.Or(p.usual, took)*3/4+took/4, 1)
	if k != identical {
		p.replySize = max(size, p.replySize-p.replySize/16-1)
	}
	if took < b.quickest || k == gets && sent.Sub(b.quickestSince) > timing.QuickestMemory {
		b.quickest, b.quickestSince = max(took, 1), sent
	}
}

// seedQuickest takes the time of the probes, which precede any load.
func (b *batcher) seedQuickest(now time.Time) {
	for _, c := range b.pool.View().Healthy() {
		b.quickest, b.quickestSince = max(b.quickest, c.Conn.Latency()), now
	}
}

// waitFor returns how long a new batch may wait for a place in flight. That pays only where
// requests are slow because there are many. Where they are slow for the distance, it is all loss.
func (b *batcher) waitFor(k kind) time.Duration {
	usual := b.profiles[k].usual
	distant := b.quickest > timing.Distant || k != identical && usual > timing.Distant
	unloaded := !k.writes() && usual != 0 && usual < 2*b.quickest
	if distant || unloaded {
		return 0
	}
	return timing.MaxBatchWait
}
