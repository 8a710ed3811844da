package lock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/wait"
	"github.com/outrigger/outrigger/retry"
)

// claim is one acquisition: a key in the lock's queue. The key with the lowest
// create revision holds the lock, and that revision is its token.
type claim struct {
	session     *Session
	lease       *lease
	number      int
	prefix, key string
	token       Token
	tenure      *tenure
	watchTimer  *time.Timer
	// holding and doubtful are guarded by Session.mu.
	holding, doubtful bool
}

// attach returns nil if there is no lease to attach a claim to.
func (s *Session) attach(name string) *claim {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.current
	if l == nil || l.ctx.Err() != nil {
		return nil
	}
	if len(l.free) == 0 {
		l.numbered++
		l.free = append(l.free, l.numbered)
	}
	number := l.free[len(l.free)-1]
	l.free = l.free[:len(l.free)-1]
	c := &claim{session: s, lease: l, number: number, prefix: name + "/", key: fmt.Sprintf("%s/%x-%x", name, l.id, number), tenure: newTenure(l.ctx)}
	l.claims[c] = struct{}{}
	return c
}

// detach forgets a claim whose key is gone, and gives up a retired lease with its last.
func (c *claim) detach() {
	s, l := c.session, c.lease
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, attached := l.claims[c]; attached && !c.doubtful {
		l.free = append(l.free, c.number)
	}
	delete(l.claims, c)
	if len(l.claims) == 0 && s.current != l {
		l.end(ErrReleased)
	} else if c.doubtful && l.ctx.Err() == nil {
		c.doubtful = false
		s.work.Go(c.sweep)
	}
}

// sweep deletes the key, should it land late, for as long as other claims keep its lease alive.
func (c *claim) sweep() {
	s := c.session
	for wait.For(c.lease.ctx, s.ttl/4) == nil {
		ctx, cancel := context.WithTimeout(c.lease.ctx, s.ttl)
		if resp, err := s.cli.Get(ctx, c.key); err == nil && len(resp.Kvs) > 0 {
			_, _ = s.cli.Delete(ctx, c.key) // the next round tries again
		}
		cancel()
	}
}

// retireLease is for a write of the key whose outcome is unknown. That could land at any
// time, even after the release, and block the lock for good. A revoked lease refuses it.
func (c *claim) retireLease() {
	c.session.mu.Lock()
	defer c.session.mu.Unlock()
	c.doubtful = true
	if c.session.current == c.lease {
		c.session.current = nil
	}
}

func (s *Session) acquire(ctx context.Context, name, value string, queue bool) (*Held, error) {
	if name == "" {
		return nil, errEmptyName
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	for fresh := false; ; fresh = true {
		c, err := s.join(ctx, name)
		if err != nil {
			return nil, err
		}
		if err = c.win(ctx, value, queue); err == nil {
			return &Held{c}, nil
		}
		c.abandon(err)
		// A lease that died while the session was idle has cost no place in the queue.
		if fresh || c.token != 0 || !errors.Is(err, ErrLost) {
			return nil, err
		}
	}
}

func (c *claim) win(ctx context.Context, value string, queue bool) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.tenure.Context, func() { cancel(context.Cause(c.tenure)) })()

	var ahead string
	err := c.session.persist(ctx, func(ctx context.Context) (err error) {
		// To take a free lock costs etcd less than to join a queue.
		if !queue || !c.session.contended.Load() {
			if ahead, err = c.enqueue(ctx, value, false); !queue || !errors.Is(err, ErrLocked) {
				return err
			}
		}
		ahead, err = c.enqueue(ctx, value, true)
		c.session.contended.Store(ahead != "")
		return err
	})
	if err != nil {
		return err
	}
	if ahead != "" && !queue {
		return ErrLocked
	}
	c.watchTimer = time.AfterFunc(timing.WatchOwnKey, func() { c.session.spawn(c.watchOwnKey) })
	for ahead != "" {
		if ahead, err = c.awaitDeparture(ctx, ahead); err != nil {
			return err
		}
	}
	for !c.begin() {
		if err := c.session.persist(ctx, func(ctx context.Context) error { return c.session.renew(ctx, c.lease) }); err != nil {
			return err
		}
	}
	return context.Cause(c.tenure)
}

// begin starts the tenure, unless too little of the lease is confirmed to be of use.
func (c *claim) begin() bool {
	c.session.mu.Lock()
	defer c.session.mu.Unlock()
	c.holding = time.Until(c.lease.until) > c.lease.ttl/2
	if c.holding {
		c.tenure.extend(c.lease.until)
	}
	return c.holding
}

// leave deletes the key under the claim's guard, so that neither a repeat nor an attempt
// that arrives late can touch a later hold.
func (c *claim) leave(ctx context.Context, cause error) error {
	c.tenure.end(cause)
	if c.watchTimer != nil {
		c.watchTimer.Stop()
	}
	if c.token == 0 {
		c.retireLease() // with no guard for the delete, the key must never be used again
	}
	remove := func(ctx context.Context) error {
		if c.lease.ctx.Err() != nil {
			return nil //nolint:nilerr // the key goes with the lease
		}
		txn := c.session.cli.Txn(ctx)
		if c.token != 0 {
			txn = txn.If(c.guard())
		}
		_, err := txn.Then(clientv3.OpDelete(c.key)).Commit()
		return err
	}
	err := c.session.persist(ctx, remove)
	if err == nil {
		c.detach()
		return nil
	}
	c.session.spawn(func() {
		if c.session.persist(c.lease.ctx, remove) != nil {
			c.retireLease()
		}
		c.detach()
	})
	return err
}

// abandon takes a claim that did not win out of the queue. Its caller's context may have ended.
func (c *claim) abandon(cause error) {
	refused := errors.Is(cause, ErrLocked) || errors.Is(cause, rpctypes.ErrPermissionDenied) || retry.OutcomeOf(cause) == retry.NotApplied
	if c.token == 0 && refused && !c.retired() {
		c.tenure.end(cause)
		c.detach()
		return
	}
	ctx, cancel := context.WithTimeout(c.lease.ctx, timing.LeaveQueue)
	defer cancel()
	_ = c.leave(ctx, cause) // it goes on in the background
}

func (c *claim) retired() bool {
	c.session.mu.Lock()
	defer c.session.mu.Unlock()
	return c.session.current != c.lease
}
