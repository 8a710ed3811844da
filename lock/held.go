package lock

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Lock waits for the named lock, in order of arrival. It excludes a concurrency.Mutex
// of the same name. ctx bounds only the wait. If the waiter's lease dies, the error is [ErrLost].
func (s *Session) Lock(ctx context.Context, name string) (*Held, error) {
	return s.acquire(ctx, name, "", true)
}

// TryLock is like [Session.Lock], but returns [ErrLocked] rather than wait.
func (s *Session) TryLock(ctx context.Context, name string) (*Held, error) {
	return s.acquire(ctx, name, "", false)
}

// Held is one hold of a lock. Release it when done, also after its context has ended.
type Held struct{ claim *claim }

// Token returns the hold's fencing token.
func (h *Held) Token() Token { return h.claim.token }

// Key returns the key that stands for the hold.
func (h *Held) Key() string { return h.claim.key }

// Context ends before the server could let the lease run out and hand the lock on. If the
// key is deleted or the lease revoked, it ends as soon as the news arrives. Its cause
// is [ErrExpired], [ErrLost], [ErrReleased] or [ErrClosed].
func (h *Held) Context() context.Context { return h.claim.tenure }

// Guard returns a comparison that holds only as long as no later holder can exist. etcd
// judges it on a member's own, possibly stale, state unless the Txn has a write or a
// linearizable read in some branch. [Held.Txn] sees to that.
func (h *Held) Guard() clientv3.Cmp { return h.claim.guard() }

// Txn runs ops if the lock is still held, and otherwise returns [ErrLost].
func (h *Held) Txn(ctx context.Context, ops ...clientv3.Op) (*clientv3.TxnResponse, error) {
	// The read makes the Txn linearizable whatever ops are.
	resp, err := h.claim.session.cli.Txn(ctx).If(h.Guard()).Then(ops...).Else(clientv3.OpGet(h.Key(), clientv3.WithCountOnly())).Commit()
	if err == nil && !resp.Succeeded {
		h.claim.tenure.end(ErrLost)
		return nil, ErrLost
	}
	return resp, err
}

// Release gives the lock up. It never touches another hold, and is safe to repeat.
// If it fails, the session keeps trying in the background.
func (h *Held) Release(ctx context.Context) error { return h.claim.leave(ctx, ErrReleased) }
