package health

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/wait"
)

// probeToken is an auth token as probes use it.
type probeToken struct {
	evidence.Token
	// ctx ends when the token is found to block, and takes its probes with it.
	ctx    context.Context
	cancel context.CancelFunc
}

// authorize adds the token to a probe's headers, unless this member has refused it. The server logs a warning for each refusal.
func (t *probeToken) authorize(md metadata.MD, conn *connection) (added bool) {
	if t == nil || t.Value == "" || conn.refused.Load() == t {
		return false
	}
	md.Set(rpctypes.TokenFieldNameGRPC, t.Value)
	return true
}

// watchToken finds out whether a read probe hangs for its token, until ctx ends. After a restore,
// a simple token names a Raft index that the cluster has yet to reach, and etcd waits for that.
// Only one member is needed to show it, since no other proves quorum.
func (m *Monitor) watchToken(ctx context.Context, conn *connection, token *probeToken) *time.Timer {
	return wait.Recheck(timing.TokenCheck, func() time.Duration {
		switch {
		case ctx.Err() != nil:
			return 0
		case !m.stalled.Load():
			return timing.TokenCheck
		}
		m.spawn(func() {
			r, _ := askRead(metadata.NewOutgoingContext(ctx, probeHeaders()), conn, []byte(rpc.ProbeKey))
			if r.answer == success && wait.For(ctx, timing.MinGrace) == nil && m.stalled.Load() {
				token.Blocks()
				token.cancel()
			}
		})
		return 0
	})
}
