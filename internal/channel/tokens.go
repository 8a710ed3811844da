package channel

import (
	"cmp"
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

// maxTokens bounds the tokens that are kept alive. Further ones are not.
const maxTokens = 1 << 16

// tokenUses is when each member last saw each simple token that the client cannot renew.
type tokenUses struct {
	// mu guards the fields below.
	mu sync.Mutex
	// current and previous are two generations, so that a token which is no longer used is forgotten.
	current, previous map[string]map[string]time.Time
	began             time.Time
}

// KeepTokenAlive follows a call that a member has served. Each member expires a simple token by
// its own last sight of it. clientv3 shows it to all in turn, whereas writes here go to one. So
// the member that has waited longest is sent an empty Txn, which it answers from memory.
func (c *Channel) KeepTokenAlive(ctx context.Context, served *pool.Conn, invoker grpc.UnaryInvoker) {
	if c.logsIn(ctx) {
		return
	}
	token := c.fixedToken(ctx)
	if token == "" {
		return
	}
	if _, simple := rpc.CutSimpleToken(token); !simple {
		return
	}
	if conn := c.tokens.used(time.Now(), token, served, c.Pool.View().Healthy()); conn != nil {
		c.Pool.Go(func() {
			ctx, cancel := context.WithTimeout(c.Pool.Context(), timing.ServerTimeout)
			defer cancel()
			directed := &pool.Directed{Context: metadata.NewOutgoingContext(ctx, newHeaders(token).plain), Conn: conn, Link: conn.Link()}
			_ = invoker(directed, pb.KV_Txn_FullMethodName, &pb.TxnRequest{}, &pb.TxnResponse{}, c.ClientConn) // the caller's next call finds out
		})
	}
}

// used returns the member that is to be shown the token now, or nil.
func (u *tokenUses) used(now time.Time, token string, served *pool.Conn, members []pool.Candidate) (due *pool.Conn) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if now.Sub(u.began) > timing.MaxLoginPause {
		u.current, u.previous, u.began = map[string]map[string]time.Time{}, u.current, now
	}
	seen := u.current[token]
	if seen == nil {
		if len(u.current) == maxTokens {
			return nil
		}
		seen = map[string]time.Time{}
		for _, m := range members { // a token is new to us soon after its login, which all members see
			seen[m.Endpoint] = cmp.Or(u.previous[token][m.Endpoint], now)
		}
		u.current[token] = seen
	}
	seen[served.Name()] = now
	oldest := now.Add(-timing.TokenTouch)
	for _, m := range members {
		if at := seen[m.Endpoint]; !at.After(oldest) {
			due, oldest = m.Conn, at
		}
	}
	if due != nil {
		seen[due.Name()] = now
	}
	return due
}
