package lock

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/wait"
)

// Session takes locks on one cluster, under a lease that it keeps alive. It is safe for
// concurrent use: each acquisition has a key of its own, so goroutines exclude each other.
// If the lease is lost, so are its locks, and the next acquisition gets a new one.
type Session struct {
	cli *clientv3.Client
	ttl time.Duration

	ctx  context.Context
	stop context.CancelCauseFunc
	work sync.WaitGroup
	// granting has an element while a lease is being chosen.
	granting chan struct{}
	// contended is whether the last acquisition had to wait.
	contended atomic.Bool

	// mu guards the fields below, and those of each lease and claim that say so.
	mu sync.Mutex
	// current takes new claims. leases has it, and those retired that still have claims.
	current *lease
	leases  map[*lease]struct{}
}

// lease is one etcd lease and the claims that hang on it.
type lease struct {
	id clientv3.LeaseID
	// ctx ends when the lease is known to be gone, or is given up.
	ctx context.Context
	end context.CancelCauseFunc

	// The rest is guarded by Session.mu.
	until time.Time
	// ttl is what the latest reply granted.
	ttl    time.Duration
	claims map[*claim]struct{}
	// numbered counts the key numbers made, and free lists those not in use. They are
	// reused because etcd walks every key ever deleted under a prefix, until a compaction.
	numbered int
	free     []int
}

// NewSession returns a session whose locks pass on ttl after their holder has died.
// A holder outlasts an election only if that takes less than about half of it; 10 s is a
// good choice. It sends nothing before the first acquisition.
func NewSession(cli *clientv3.Client, ttl time.Duration) (*Session, error) {
	if cli == nil {
		return nil, errors.New("lock: a session needs a client")
	}
	if err := checkTTL(ttl); err != nil {
		return nil, err
	}
	s := &Session{cli: cli, ttl: ttl, granting: make(chan struct{}, 1), leases: map[*lease]struct{}{}}
	ctx, cancel := context.WithCancelCause(context.Background())
	unhook := context.AfterFunc(cli.Ctx(), func() { cancel(ErrClosed) })
	s.ctx, s.stop = ctx, func(cause error) { unhook(); cancel(cause) }
	return s, nil
}

// Close ends the session's locks and waits. If it fails, they pass on when the TTL runs out.
func (s *Session) Close(ctx context.Context) (err error) {
	s.mu.Lock()
	s.stop(ErrClosed)
	leases := s.leases
	s.leases, s.current = map[*lease]struct{}{}, nil
	s.mu.Unlock()
	s.work.Wait()
	for l := range leases {
		err = errors.Join(err, revoke(ctx, s.cli, l.id))
	}
	return err
}

func revoke(ctx context.Context, cli *clientv3.Client, id clientv3.LeaseID) error {
	if _, err := cli.Revoke(ctx, id); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		return err
	}
	return nil
}

// spawn runs f on a goroutine that Close waits for, unless the session is closed.
func (s *Session) spawn(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() == nil {
		s.work.Go(f)
	}
}

// persist repeats a step that is safe to repeat, until it has a definite answer or ctx ends.
func (s *Session) persist(ctx context.Context, step func(context.Context) error) error {
	for limit := s.ttl / 4; ; limit = backoff.Next(limit, 0, 4*s.ttl) {
		// The limit is for clients that would wait on a sick member for ever.
		try, cancel := context.WithTimeout(ctx, limit)
		err := step(try)
		cancel()
		if err == nil || !transient(err) && ctx.Err() == nil {
			return err
		}
		if wait.For(ctx, timing.LockRetry) != nil {
			return context.Cause(ctx)
		}
	}
}

func transient(err error) bool {
	action := rpc.RuleFor(err).Action
	return action == rpc.FailOver || action == rpc.Retry || errors.Is(err, errNewLeader) || status.Code(err) == codes.Unavailable
}

// join attaches a new claim to the current lease, which it grants if there is none.
func (s *Session) join(ctx context.Context, name string) (*claim, error) {
	if c := s.attach(name); c != nil {
		return c, nil
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.ctx, func() { cancel(ErrClosed) })()
	select {
	case s.granting <- struct{}{}:
		defer func() { <-s.granting }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	for {
		if c := s.attach(name); c != nil {
			return c, nil
		}
		if err := s.persist(ctx, s.grant); err != nil {
			return nil, err
		}
	}
}

func (s *Session) grant(ctx context.Context) error {
	if s.ctx.Err() != nil {
		return ErrClosed
	}
	sent := time.Now()
	resp, err := s.cli.Grant(ctx, int64(s.ttl.Seconds()))
	if err != nil {
		return err
	}
	ttl := granted(s.ttl, resp.TTL)
	l := &lease{id: resp.ID, ttl: ttl, until: validUntil(sent, ttl), claims: map[*claim]struct{}{}}
	l.ctx, l.end = context.WithCancelCause(s.ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return ErrClosed
	}
	s.current, s.leases[l] = l, struct{}{}
	s.work.Go(func() { s.keep(l) })
	return nil
}

// keep renews a lease for as long as it is wanted, and then revokes it.
func (s *Session) keep(l *lease) {
	for interval := s.renewalInterval(l); wait.For(l.ctx, interval) == nil; {
		ctx, cancel := context.WithTimeout(l.ctx, s.ttl/3)
		interval = timing.LockRetry
		if s.renew(ctx, l) == nil {
			interval = s.renewalInterval(l)
		}
		cancel()
	}
	if s.ctx.Err() != nil {
		return // Close revokes it
	}
	ctx, cancel := context.WithTimeout(s.ctx, s.ttl)
	defer cancel()
	err := s.persist(ctx, func(ctx context.Context) error { return revoke(ctx, s.cli, l.id) })
	if err == nil || s.ctx.Err() == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.leases, l)
	}
}

func (s *Session) renewalInterval(l *lease) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return max(l.ttl/4, timing.LockRetry)
}

// renew extends the lease, and the tenure of each of its holders.
func (s *Session) renew(ctx context.Context, l *lease) error {
	var readable string
	s.mu.Lock()
	for c := range l.claims {
		readable = c.key // a key that the user is sure to be allowed to read
		break
	}
	s.mu.Unlock()

	sent := time.Now()
	renewal, err := s.cli.KeepAliveOnce(ctx, l.id)
	if errors.Is(err, rpctypes.ErrLeaseNotFound) {
		l.end(ErrLost)
		return ErrLost
	}
	if err != nil {
		return err
	}
	ttl := granted(s.ttl, renewal.TTL)
	until := validUntil(sent, ttl)
	s.shorten(l, ttl, until)
	if readable == "" {
		return nil
	}
	if _, err := confirm(ctx, s.cli, renewal, readable); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if until.After(l.until) {
		l.until = until
	}
	for c := range l.claims {
		if c.holding {
			c.tenure.extend(l.until)
		}
	}
	return nil
}

// shorten takes a renewal that grants less than was asked at its word, confirmed or not.
func (s *Session) shorten(l *lease, ttl time.Duration, until time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	l.ttl = ttl
	if ttl == s.ttl || until.After(l.until) {
		return
	}
	l.until = until
	for c := range l.claims {
		c.tenure.shorten(until)
	}
}
