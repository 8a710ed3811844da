package lock

import (
	"context"
	"iter"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/wait"
)

// Leadership is the hold of an election's winner, with the same token and loss signal.
type Leadership struct{ *Held }

// Campaign waits to lead the named election, and publishes value once it does. It
// takes turns with a concurrency.Election of the same name.
func (s *Session) Campaign(ctx context.Context, name, value string) (Leadership, error) {
	held, err := s.acquire(ctx, name, value, true)
	return Leadership{held}, err
}

// Proclaim publishes a new value, or returns [ErrLost].
func (l Leadership) Proclaim(ctx context.Context, value string) error {
	_, err := l.Txn(ctx, clientv3.OpPut(l.Key(), value, clientv3.WithIgnoreLease()))
	return err
}

// Resign is [Held.Release].
func (l Leadership) Resign(ctx context.Context) error { return l.Release(ctx) }

// Leader is who leads an election. The zero value is nobody.
type Leader struct {
	Key, Value string
	Token      Token
}

// Observe yields the present leader, and then each change, until it yields an error,
// as it does when ctx ends or the client is closed. A slow consumer gets the latest, and
// skips those in between.
func Observe(ctx context.Context, cli *clientv3.Client, name string) iter.Seq2[Leader, error] {
	return func(yield func(Leader, error) bool) {
		if name == "" {
			yield(Leader{}, errEmptyName)
			return
		}
		var last *Leader
		for {
			leader, revision, err := readLeader(ctx, cli, name+"/")
			if err != nil && cli.Ctx().Err() != nil {
				err = ErrClosed
			}
			if err != nil && transient(err) && wait.For(ctx, timing.LockRetry) == nil {
				continue
			}
			if err != nil {
				yield(Leader{}, err)
				return
			}
			if (last == nil || *last != leader) && !yield(leader, nil) {
				return
			}
			last = &leader
			awaitChange(ctx, cli, name, leader, revision)
		}
	}
}

// readLeader returns the leader as of a revision.
func readLeader(ctx context.Context, cli *clientv3.Client, prefix string) (Leader, int64, error) {
	for {
		var revision int64
		var valueless bool
		kv, err := findFirst(prefix, func(limit int64) ([]*mvccpb.KeyValue, error) {
			opts := append(clientv3.WithFirstCreate(), clientv3.WithLimit(limit))
			valueless = limit == 0
			if valueless {
				opts = append(opts, clientv3.WithKeysOnly())
			}
			resp, err := cli.Get(ctx, prefix, opts...)
			if err != nil {
				return nil, err
			}
			revision = resp.Header.GetRevision()
			return resp.Kvs, nil
		})
		if err == nil && kv != nil && valueless {
			resp, err := cli.Get(ctx, string(kv.GetKey()))
			if err != nil {
				return Leader{}, 0, err
			}
			if len(resp.Kvs) == 0 || resp.Kvs[0].GetCreateRevision() != kv.GetCreateRevision() {
				continue
			}
			kv, revision = resp.Kvs[0], resp.Header.GetRevision()
		}
		return Leader{Key: string(kv.GetKey()), Value: string(kv.GetValue()), Token: Token(kv.GetCreateRevision())}, revision, err
	}
}

func awaitChange(ctx context.Context, cli *clientv3.Client, name string, leader Leader, revision int64) {
	// A member that is cut off would otherwise keep a stock client's watch open and silent.
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	key, opts := leader.Key, []clientv3.OpOption{clientv3.WithRev(revision + 1)}
	if key == "" {
		key, opts = name+"/", append(opts, clientv3.WithPrefix())
	}
	for resp := range cli.Watch(ctx, key, opts...) {
		if slices.ContainsFunc(resp.Events, func(e *clientv3.Event) bool { return inQueue(name+"/", e.Kv) }) {
			return
		}
	}
	_ = wait.For(ctx, timing.LockRetry) // the watch failed
}
