package main

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/outrigger/outrigger/lock"
)

// A locker takes the lock, and stores what update returns under key.
type locker func(ctx context.Context, key string, update func() (string, error)) error

// newMutexLocker trusts the lock: whoever has won it, writes.
func newMutexLocker(cli *clientv3.Client) (locker, error) {
	return func(ctx context.Context, key string, update func() (string, error)) error {
		session, err := concurrency.NewSession(cli, concurrency.WithTTL(int(ttl.Seconds())))
		if err != nil {
			return err
		}
		defer session.Close() // which releases the lock
		if err := concurrency.NewMutex(session, key+"-lock").Lock(ctx); err != nil {
			return err
		}
		value, err := update()
		if err == nil {
			_, err = cli.Put(ctx, key, value)
		}
		return err
	}, nil
}

// newFencedLocker writes under the lock's guard, so etcd refuses a holder that is stale.
func newFencedLocker(cli *clientv3.Client) (locker, error) {
	session, err := lock.NewSession(cli, ttl)
	return func(ctx context.Context, key string, update func() (string, error)) error {
		held, err := session.Lock(ctx, key+"-lock")
		if err != nil {
			return err
		}
		defer func() { _ = held.Release(ctx) }() // on failure the session keeps trying
		value, err := update()
		if err == nil {
			_, err = held.Txn(ctx, clientv3.OpPut(key, value))
		}
		return err
	}, err
}
