package lock

import (
	"bytes"
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/wait"
	"github.com/outrigger/outrigger/retry"
)

// enqueue creates the key, or finds it if an earlier try did. It returns the key just ahead, if any.
// Without queue it creates none where it can tell at once that the lock is taken.
func (c *claim) enqueue(ctx context.Context, value string, queue bool) (ahead string, err error) {
	vacant := clientv3.Compare(clientv3.CreateRevision(c.key), "=", 0)
	ops := []clientv3.Op{c.before(0, 1), clientv3.OpPut(c.key, value, clientv3.WithLease(c.lease.id))}
	otherwise := []clientv3.Op{clientv3.OpGet(c.key)}
	if !queue {
		vacant = clientv3.Compare(clientv3.CreateRevision(c.prefix), "=", 0).WithPrefix()
		ops, otherwise = ops[1:], append(otherwise, ops[0])
	}
	resp, err := c.session.cli.Txn(ctx).If(vacant).Then(ops...).Else(otherwise...).Commit()
	switch {
	case errors.Is(err, rpctypes.ErrLeaseNotFound):
		c.lease.end(ErrLost)
		return "", ErrLost
	case err != nil:
		// Without a queue all that is read is compared too, so every member denies it alike.
		if retry.OutcomeOf(err) != retry.NotApplied && (queue || !errors.Is(err, rpctypes.ErrPermissionDenied)) {
			c.retireLease()
		}
		return "", err
	}
	found := resp.Responses[0].GetResponseRange().GetKvs()
	switch {
	case resp.Succeeded:
		c.token = Token(resp.Header.GetRevision())
		if first := firstIn(c.prefix, found); first != nil || len(found) == 0 {
			return string(first.GetKey()), nil
		}
	case len(found) > 0:
		c.token = Token(found[0].GetCreateRevision())
	case firstIn(c.prefix, resp.Responses[1].GetResponseRange().GetKvs()) != nil:
		return "", ErrLocked
	default:
		return c.enqueue(ctx, value, true)
	}
	return c.ahead(ctx)
}

// before reads up to limit keys under the prefix that are older than token, newest first. 0 is no bound.
func (c *claim) before(token Token, limit int64) clientv3.Op {
	return clientv3.OpGet(c.prefix, clientv3.WithPrefix(), clientv3.WithKeysOnly(), clientv3.WithLimit(limit),
		clientv3.WithSort(clientv3.SortByCreateRevision, clientv3.SortDescend), clientv3.WithMaxCreateRev(max(int64(token)-1, 0)))
}

// inQueue tells a lock's own keys from those of a lock with a longer name, which sort among them.
func inQueue(prefix string, kv *mvccpb.KeyValue) bool {
	return !bytes.ContainsRune(bytes.TrimPrefix(kv.GetKey(), []byte(prefix)), '/')
}

// firstIn returns the first of kvs that is in the queue, or nil.
func firstIn(prefix string, kvs []*mvccpb.KeyValue) *mvccpb.KeyValue {
	for _, kv := range kvs {
		if inQueue(prefix, kv) {
			return kv
		}
	}
	return nil
}

// findFirst returns the first key in the queue that read yields, or nil. It reads them all
// only if the very first is another lock's.
func findFirst(prefix string, read func(limit int64) ([]*mvccpb.KeyValue, error)) (*mvccpb.KeyValue, error) {
	kvs, err := read(1)
	if err == nil && len(kvs) > 0 && !inQueue(prefix, kvs[0]) {
		kvs, err = read(0)
	}
	return firstIn(prefix, kvs), err
}

func (c *claim) guard() clientv3.Cmp {
	return clientv3.Compare(clientv3.CreateRevision(c.key), "=", int64(c.token))
}

// ahead returns the key just ahead in the queue, in one step with the check that the
// claim's own is still there. A waiter whose lease has died thus never wins.
func (c *claim) ahead(ctx context.Context) (string, error) {
	kv, err := findFirst(c.prefix, func(limit int64) ([]*mvccpb.KeyValue, error) {
		return c.readGuarded(ctx, c.before(c.token, limit))
	})
	return string(kv.GetKey()), err
}

func (c *claim) readGuarded(ctx context.Context, read clientv3.Op) ([]*mvccpb.KeyValue, error) {
	resp, err := c.session.cli.Txn(ctx).If(c.guard()).Then(read).Commit()
	switch {
	case err != nil:
		return nil, err
	case !resp.Succeeded:
		c.tenure.end(ErrLost)
		return nil, ErrLost
	}
	return resp.Responses[0].GetResponseRange().GetKvs(), nil
}

// awaitDeparture watches one key alone, so that a release wakes one waiter. It returns
// the key that is ahead afterwards, which may be the same.
func (c *claim) awaitDeparture(ctx context.Context, key string) (ahead string, err error) {
	look := func(ctx context.Context) (err error) {
		ahead, err = c.ahead(ctx)
		return err
	}
	err = c.awaitDeletion(ctx, key, func() (bool, error) {
		err := c.session.persist(ctx, look)
		return ahead != key, err
	})
	if err != nil || ahead != key {
		return ahead, err
	}
	return ahead, c.session.persist(ctx, look)
}

// awaitDeletion watches from now, and only then asks whether it is too late. A watch from a
// past revision would wait for etcd's next catch-up round. It gives up after one TTL,
// since a client other than Outrigger's may be watching on a member that is cut off.
func (c *claim) awaitDeletion(ctx context.Context, key string, gone func() (bool, error)) error {
	ctx, cancel := context.WithTimeout(ctx, c.session.ttl)
	defer cancel()
	deletions := c.session.cli.Watch(ctx, key, clientv3.WithFilterPut())
	if gone, err := gone(); gone || err != nil {
		return err
	}
	if resp := <-deletions; len(resp.Events) == 0 {
		_ = wait.For(ctx, timing.LockRetry) // the watch failed
	}
	return nil
}

// watchOwnKey ends the claim when its key is deleted or its lease revoked.
func (c *claim) watchOwnKey() {
	ctx := c.tenure.Context
	gone := func() (bool, error) {
		return false, c.session.persist(ctx, func(ctx context.Context) error {
			_, err := c.readGuarded(ctx, clientv3.OpGet(c.key, clientv3.WithCountOnly()))
			return err
		})
	}
	for ctx.Err() == nil {
		if c.awaitDeletion(ctx, c.key, gone) != nil {
			_ = wait.For(ctx, c.session.ttl/4)
		}
	}
}
