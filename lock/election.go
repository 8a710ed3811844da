package lock

import (
	"context"
	"iter"

	clientv3 "go.etcd.io/etcd/client/v3"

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
			resp, err := cli.Get(ctx, name+"/", clientv3.WithFirstCreate()...)
			if err != nil && cli.Ctx().Err() != nil {
				err = ErrClosed
			}
			if err != nil && transient(err) && wait.For(ctx, retryPause) == nil {
				continue
			}
			if err != nil {
				yield(Leader{}, err)
				return
			}
			var leader Leader
			for _, kv := range resp.Kvs {
				leader = Leader{Key: string(kv.GetKey()), Value: string(kv.GetValue()), Token: Token(kv.GetCreateRevision())}
			}
			if (last == nil || *last != leader) && !yield(leader, nil) {
				return
			}
			last = &leader
			awaitChange(ctx, cli, name, leader, resp.Header.GetRevision())
		}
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
	if resp := <-cli.Watch(ctx, key, opts...); len(resp.Events) == 0 {
		_ = wait.For(ctx, retryPause) // the watch failed
	}
}
