package lock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// QuorumHeld is one hold of a [Quorum] lock. Release it when done, also after its context has ended.
type QuorumHeld struct {
	quorum                    *Quorum
	owner, ownerKey, tokenKey string
	token                     Token
	tenure                    *tenure
	seats                     []*seat
	// steps are the calls that go on after a majority has answered. They end with the tenure.
	steps sync.WaitGroup

	// mu guards extensions, and orders steps.Go before steps.Wait.
	mu         sync.Mutex
	extensions int
}

// seat is a hold's part on one cluster. Its other fields are final once decided is closed.
type seat struct {
	cli     *clientv3.Client
	number  int
	decided chan struct{}
	lease   clientv3.LeaseID
	taken   bool
	// token is the highest that the cluster knew.
	token Token
	// ttl is the time.Duration that the latest reply granted. It alone changes later.
	ttl atomic.Int64
}

func shortestTTL(seats []*seat) time.Duration {
	shortest := seats[0].ttl.Load()
	for _, s := range seats {
		shortest = min(shortest, s.ttl.Load())
	}
	return time.Duration(shortest)
}

// Token returns the hold's fencing token.
func (h *QuorumHeld) Token() Token { return h.token }

// Context ends before a majority of the clusters could hand the lock on. Its cause is
// [ErrExpired] or [ErrReleased].
func (h *QuorumHeld) Context() context.Context { return h.tenure }

// Extend restarts the TTL on a majority. If it fails, the hold lasts as long as it would have,
// unless a cluster has answered that less is left.
func (h *QuorumHeld) Extend(ctx context.Context) error {
	h.mu.Lock()
	h.extensions--
	exhausted := h.extensions < 0
	h.mu.Unlock()
	if exhausted {
		return ErrExtensionLimit
	}
	start := time.Now()
	renewed, err := h.onMajority(ctx, func(ctx context.Context, s *seat) error {
		<-s.decided
		if !s.taken {
			return ErrLost
		}
		renewal, err := s.cli.KeepAliveOnce(ctx, s.lease)
		if err != nil {
			return err
		}
		ttl := granted(h.quorum.cfg.TTL, renewal.TTL)
		s.ttl.Store(int64(ttl))
		if ttl < h.quorum.cfg.TTL {
			h.tenure.shorten(validUntil(start, ttl))
		}
		read, err := confirm(ctx, s.cli, renewal, h.ownerKey)
		if err == nil && (len(read.Kvs) == 0 || string(read.Kvs[0].GetValue()) != h.owner) {
			return ErrLost
		}
		return err
	})
	if err != nil {
		return err
	}
	h.tenure.extend(validUntil(start, shortestTTL(renewed)))
	return context.Cause(h.tenure)
}

// Release gives the lock up on every cluster. It never touches another hold, and is safe
// to repeat. It fails only if so many clusters missed it that others must wait for the TTL.
func (h *QuorumHeld) Release(ctx context.Context) error {
	h.mu.Lock()
	h.tenure.end(ErrReleased)
	h.mu.Unlock()
	h.steps.Wait()

	// Revoking, unlike deleting, also refuses an attempt that arrives late.
	ctx, cancel := context.WithTimeout(ctx, h.quorum.cfg.StepTimeout)
	defer cancel()
	errs := make([]error, len(h.seats))
	var revocations sync.WaitGroup
	for i, s := range h.seats {
		if s.lease != 0 {
			revocations.Go(func() { errs[i] = revoke(ctx, s.cli, s.lease) })
		}
	}
	revocations.Wait()
	errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
	if len(h.seats)-len(errs) < h.quorum.majority() {
		return fmt.Errorf("%w: %w", ErrNoMajority, errors.Join(errs...))
	}
	return nil
}

// onMajority runs step on all seats at once, and returns as soon as a majority has
// succeeded or no longer can. A cluster that is down thus costs no time.
func (h *QuorumHeld) onMajority(ctx context.Context, step func(context.Context, *seat) error) ([]*seat, error) {
	type result struct {
		number int
		err    error
	}
	seats := h.seats
	results := make(chan result, len(seats))
	h.mu.Lock()
	if h.tenure.Err() != nil {
		h.mu.Unlock()
		return nil, context.Cause(h.tenure)
	}
	for i, s := range seats {
		h.steps.Go(func() {
			// The step may outlive the caller's context, but keeps its values.
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), h.quorum.cfg.StepTimeout)
			defer cancel()
			defer context.AfterFunc(h.tenure.Context, cancel)()
			results <- result{i, step(ctx, s)}
		})
	}
	h.mu.Unlock()

	var succeeded []*seat
	var failures []error
	for len(succeeded) < h.quorum.majority() {
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case r := <-results:
			if r.err == nil {
				succeeded = append(succeeded, seats[r.number])
				continue
			}
			if errors.Is(r.err, ErrSameCluster) {
				return nil, r.err
			}
			failures = append(failures, fmt.Errorf("cluster %d: %w", r.number, r.err))
			if len(seats)-len(failures) < h.quorum.majority() {
				return nil, fmt.Errorf("%w: %w", ErrNoMajority, errors.Join(failures...))
			}
		}
	}
	return succeeded, nil
}
