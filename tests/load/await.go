package load

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
)

// Until polls a condition, and names it in the error if ctx ends first.
func Until(ctx context.Context, what string, condition func() bool) error {
	for !condition() {
		if ctx.Err() != nil {
			return fmt.Errorf("waiting until %s: %w", what, ctx.Err())
		}
		time.Sleep(5 * time.Millisecond)
	}
	return nil
}

// AwaitReady waits until an Outrigger client has found every endpoint healthy or a learner.
func AwaitReady(ctx context.Context, cli *clientv3.Client) error {
	unready := func(m health.Member) bool { return m.State != health.Healthy && m.State != health.Learner }
	return Until(ctx, "all members are known", func() bool {
		s := client.Health(cli)
		return s.Quorum == health.Proven && !slices.ContainsFunc(s.Members, unready)
	})
}

// AwaitState waits until an Outrigger client sees a member in the given state.
func AwaitState(ctx context.Context, cli *clientv3.Client, m *etcdtest.Member, state health.State) error {
	return Until(ctx, m.Name+" is "+state.String(), func() bool { return ViewOf(client.Health(cli), m).State == state })
}

// ViewOf returns what a snapshot says of a member.
func ViewOf(s health.Snapshot, m *etcdtest.Member) health.Member {
	for _, seen := range s.Members {
		if strings.HasSuffix(m.Endpoint(), "://"+seen.Endpoint) {
			return seen
		}
	}
	return health.Member{}
}

// AwaitCalls waits until the next n calls and all earlier ones have ended, and every
// watch has got as far as their writes.
func (r *Run) AwaitCalls(ctx context.Context, n int) error {
	total := len(r.Calls(time.Time{}, time.Time{})) + n
	var ended int
	var revision int64
	err := Until(ctx, "the calls have ended", func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		for ; ended < min(total, len(r.calls)) && !r.calls[ended].Pending; ended++ {
			revision = max(revision, r.calls[ended].revision)
		}
		return ended == total
	})
	if err != nil {
		return err
	}
	return Until(ctx, "the watches have the events", func() bool {
		return !slices.ContainsFunc(r.allWatches(), func(w *watch) bool { return w.reached() < revision })
	})
}
