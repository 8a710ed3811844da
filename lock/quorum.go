package lock

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/wait"
)

var (
	// ErrNoMajority means that too few clusters answered in time.
	ErrNoMajority = errors.New("lock: no majority of the clusters")
	// ErrSameCluster means that two of a quorum's clients lead to one cluster.
	ErrSameCluster = errors.New("lock: two clients lead to one cluster")
	// ErrExtensionLimit means that a hold has been extended as often as it may be.
	ErrExtensionLimit = errors.New("lock: no extension left")
)

// QuorumConfig configures a [Quorum].
type QuorumConfig struct {
	// TTL is how long a hold lasts, from its start or its last extension.
	TTL time.Duration
	// StepTimeout limits each step on one cluster. The default is a fifth of the TTL.
	StepTimeout time.Duration
	// MaxExtensions is how often a hold may be extended. The default is 10; a
	// negative value allows none.
	MaxExtensions int
}

// Quorum is a lock over several independent clusters, held by whoever has it on a
// majority of them. It is the Redlock algorithm, with a fencing token added.
//
// All parties must use the same clusters. One that has lost its data must stay out
// until a TTL has passed and its token key has been restored from the others.
type Quorum struct {
	clients    []*clientv3.Client
	cfg        QuorumConfig
	clusterIDs clusterIDs
}

// NewQuorum returns a lock service with one client per cluster. It sends nothing. The first
// attempt waits up to one step for every cluster's ID, and from when two clients have given
// the same, each attempt fails with [ErrSameCluster].
func NewQuorum(clients []*clientv3.Client, cfg QuorumConfig) (*Quorum, error) {
	if err := checkTTL(cfg.TTL); err != nil {
		return nil, err
	}
	cfg.StepTimeout, cfg.MaxExtensions = cmp.Or(cfg.StepTimeout, cfg.TTL/5), cmp.Or(cfg.MaxExtensions, 10)
	if len(clients) == 0 || slices.Contains(clients, nil) {
		return nil, errors.New("lock: a quorum needs one client for each cluster")
	}
	if cfg.StepTimeout < 0 || cfg.StepTimeout > cfg.TTL/2 {
		return nil, fmt.Errorf("lock: the step timeout is %v, but must be positive and half the TTL at most", cfg.StepTimeout)
	}
	for i, cli := range clients {
		if j := slices.Index(clients, cli); j < i {
			return nil, fmt.Errorf("%w: numbers %d and %d", ErrSameCluster, j, i)
		}
	}
	return &Quorum{clients: slices.Clone(clients), cfg: cfg, clusterIDs: clusterIDs{ids: make([]uint64, len(clients))}}, nil
}

func (q *Quorum) majority() int { return len(q.clients)/2 + 1 }

// Lock tries until it has the lock or ctx ends, at random intervals so that rivals do
// not keep splitting the clusters between them. It is not fair.
func (q *Quorum) Lock(ctx context.Context, name string) (*QuorumHeld, error) {
	for window := timing.FirstQuorumRetry; ; window = backoff.Next(window, 0, q.cfg.StepTimeout) {
		held, err := q.TryLock(ctx, name)
		if !errors.Is(err, ErrLocked) && !errors.Is(err, ErrNoMajority) {
			return held, err
		}
		if wait.For(ctx, backoff.Within(window)) != nil {
			return nil, fmt.Errorf("%w: %w", context.Cause(ctx), err)
		}
	}
}

// TryLock makes one attempt. On failure it gives up what it got, and returns [ErrLocked]
// if some cluster had another holder, or else [ErrNoMajority] with each cluster's cause.
func (q *Quorum) TryLock(ctx context.Context, name string) (*QuorumHeld, error) {
	if name == "" {
		return nil, errEmptyName
	}
	h := &QuorumHeld{
		quorum: q, owner: rand.Text(), ownerKey: name + ".quorum/v1/owner", tokenKey: name + ".quorum/v1/token",
		tenure: newTenure(context.Background()), extensions: q.cfg.MaxExtensions,
	}
	if err := q.identify(ctx, h.ownerKey); err != nil {
		return nil, err
	}
	for i, cli := range q.clients {
		h.seats = append(h.seats, &seat{number: i, cli: cli, decided: make(chan struct{})})
	}
	if err := h.acquire(ctx); err != nil {
		_ = h.Release(context.WithoutCancel(ctx)) // what cannot be reached runs out
		return nil, err
	}
	return h, nil
}

// acquire reads the highest token from a majority and stores the next on it, in each
// cluster while it owns the lock there. Any two majorities share a cluster, where one
// hold came after the other and so read its token.
func (h *QuorumHeld) acquire(ctx context.Context) error {
	start := time.Now()
	taken, err := h.onMajority(ctx, h.take)
	if err != nil {
		return err
	}
	for _, s := range taken {
		h.token = max(h.token, s.token+1)
	}
	stored, err := h.onMajority(ctx, h.storeToken)
	if err != nil {
		return err
	}
	h.tenure.extend(validUntil(start, shortestTTL(stored)))
	if h.tenure.Err() != nil {
		return fmt.Errorf("%w within the TTL", ErrNoMajority)
	}
	return nil
}

func (h *QuorumHeld) take(ctx context.Context, s *seat) error {
	defer close(s.decided)
	grant, err := s.cli.Grant(ctx, int64(h.quorum.cfg.TTL.Seconds()))
	if err != nil {
		return err
	}
	s.lease = grant.ID
	s.ttl.Store(int64(granted(h.quorum.cfg.TTL, grant.TTL)))
	if err := h.quorum.clusterIDs.note(s.number, grant.GetClusterId()); err != nil {
		return err
	}
	resp, err := s.cli.Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(h.ownerKey), "=", 0)).
		Then(clientv3.OpGet(h.tokenKey), clientv3.OpPut(h.ownerKey, h.owner, clientv3.WithLease(s.lease))).Commit()
	if err != nil {
		return err
	}
	if !resp.Succeeded {
		return ErrLocked
	}
	for _, kv := range resp.Responses[0].GetResponseRange().GetKvs() {
		n, err := strconv.ParseInt(string(kv.GetValue()), 10, 64)
		if err != nil || n < 0 || n == math.MaxInt64 {
			return fmt.Errorf("the key %q does not hold a token", h.tokenKey)
		}
		s.token = Token(n)
	}
	s.taken = true
	return nil
}

// storeToken includes the clusters that were taken late, unless they know a higher token.
func (h *QuorumHeld) storeToken(ctx context.Context, s *seat) error {
	<-s.decided
	if !s.taken || s.token >= h.token {
		return ErrLocked
	}
	resp, err := s.cli.Txn(ctx).If(clientv3.Compare(clientv3.Value(h.ownerKey), "=", h.owner)).
		Then(clientv3.OpPut(h.tokenKey, strconv.FormatInt(int64(h.token), 10))).Commit()
	if err == nil && !resp.Succeeded {
		return ErrLost
	}
	return err
}
