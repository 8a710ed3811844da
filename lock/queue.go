package lock

import (
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/internal/wait"
	"github.com/outrigger/outrigger/retry"
)

// enqueue creates the key, or finds it if an earlier try did. It returns the key just ahead, if any.
func (c *claim) enqueue(ctx context.Context, value string, queue bool) (ahead string, err error) {
	vacant := clientv3.Compare(clientv3.CreateRevision(c.key), "=", 0)
	ops := []clientv3.Op{c.lastBefore(0), clientv3.OpPut(c.key, value, clientv3.WithLease(c.lease.id))}
	if !queue {
		vacant, ops = clientv3.Compare(clientv3.CreateRevision(c.prefix), "=", 0).WithPrefix(), ops[1:]
	}
	resp, err := c.session.cli.Txn(ctx).If(vacant).Then(ops...).Else(clientv3.OpGet(c.key)).Commit()
	switch {
	case errors.Is(err, rpctypes.ErrLeaseNotFound):
		c.lease.end(ErrLost)
		return "", ErrLost
	case err != nil:
		if retry.OutcomeOf(err) != retry.NotApplied {
			c.retireLease()
		}
		return "", err
	case resp.Succeeded:
		c.token = Token(resp.Header.GetRevision())
		return firstKey(resp), nil
	case firstKey(resp) == "":
		return "", ErrLocked
	}
	c.token = Token(resp.Responses[0].GetResponseRange().GetKvs()[0].GetCreateRevision())
	return c.ahead(ctx)
}

// lastBefore reads the newest key in the queue that is older than token, or than all if that is 0.
func (c *claim) lastBefore(token Token) clientv3.Op {
	return clientv3.OpGet(c.prefix, append(clientv3.WithLastCreate(), clientv3.WithMaxCreateRev(max(int64(token)-1, 0)), clientv3.WithKeysOnly())...)
}

func firstKey(resp *clientv3.TxnResponse) string {
	if kvs := resp.Responses[0].GetResponseRange().GetKvs(); len(kvs) > 0 {
		return string(kvs[0].GetKey())
	}
	return ""
}

func (c *claim) guard() clientv3.Cmp {
	return clientv3.Compare(clientv3.CreateRevision(c.key), "=", int64(c.token))
}

// ahead returns the key just ahead in the queue, in one step with the check that the
// claim's own is still there. A waiter whose lease has died thus never wins.
func (c *claim) ahead(ctx context.Context) (string, error) {
	resp, err := c.session.cli.Txn(ctx).If(c.guard()).Then(c.lastBefore(c.token)).Commit()
	switch {
	case err != nil:
		return "", err
	case !resp.Succeeded:
		c.tenure.end(ErrLost)
		return "", ErrLost
	}
	return firstKey(resp), nil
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
		_ = wait.For(ctx, retryPause) // the watch failed
	}
	return nil
}

// watchOwnKey ends the claim when its key is deleted or its lease revoked.
func (c *claim) watchOwnKey() {
	ctx := c.tenure.Context
	gone := func() (bool, error) {
		return false, c.session.persist(ctx, func(ctx context.Context) error {
			_, err := c.ahead(ctx)
			return err
		})
	}
	for ctx.Err() == nil {
		if c.awaitDeletion(ctx, c.key, gone) != nil {
			_ = wait.For(ctx, c.session.ttl/4)
		}
	}
}
