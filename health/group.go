package health

import (
	"context"
	"sync"
	"time"

	"github.com/outrigger/outrigger/internal/timing"
)

// Group lets the monitors of one process share the probes that they send for the sake
// of their streams. Whenever there is doubt, each still looks for itself. The zero
// value is ready to use, and holds no goroutine.
type Group struct {
	mu     sync.Mutex
	latest map[groupKey]*sharedProbe
}

// groupKey tells apart the members that one address may lead to.
type groupKey struct {
	address         string
	cluster, member uint64
}

// sharedProbe's report is set before done is closed.
type sharedProbe struct {
	sent   time.Time
	done   chan struct{}
	report report
}

// read returns another monitor's proof if one is recent, or comes within patience.
// Otherwise, or if own is set, it sends a probe and offers that to the others.
func (g *Group) read(ctx context.Context, key groupKey, own bool, patience time.Duration, send func() report) report {
	g.mu.Lock()
	probe := g.latest[key]
	if own || probe == nil || time.Since(probe.sent) >= timing.StreamProbe/2 {
		probe = g.begin(key)
		g.mu.Unlock()
		probe.report = send()
		close(probe.done)
		return probe.report
	}
	g.mu.Unlock()
	select {
	case <-probe.done:
		if r := probe.report; r.answer == success {
			r.borrowed = true
			return r
		}
	case <-time.After(patience):
	case <-ctx.Done():
	}
	return send()
}

// begin also forgets the endpoints that nobody probes any more.
func (g *Group) begin(key groupKey) *sharedProbe {
	if g.latest == nil {
		g.latest = map[groupKey]*sharedProbe{}
	}
	for other, probe := range g.latest {
		if time.Since(probe.sent) > timing.ProbeTimeout {
			delete(g.latest, other)
		}
	}
	g.latest[key] = &sharedProbe{sent: time.Now(), done: make(chan struct{})}
	return g.latest[key]
}
