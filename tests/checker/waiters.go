package checker

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/internal/wait"
	"github.com/outrigger/outrigger/tests/lockservice"
)

// CutOffWaiters plays one history. A Lock and a Campaign wait over conn, which must lead to
// the leader. That is cut off while the holder leaves, and healed. Each waiter repeats a
// call that fails, with the same lease, and must end up as the holder.
func CutOffWaiters(ctx context.Context, c *etcdtest.Cluster, conn *grpc.ClientConn) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	follower, err := c.Follower(ctx)
	if err != nil {
		return err
	}
	admin, err := clientv3.New(clientv3.Config{Endpoints: []string{follower.DirectEndpoint()}, Logger: zap.NewNop()})
	if err != nil {
		return err
	}
	defer admin.Close()
	lease, err := admin.Grant(ctx, int64(serviceTTL.Seconds()))
	if err != nil {
		return err
	}
	waiters := map[string]func() error{
		"waiters/lock": func() error {
			_, err := lockservice.Lock(ctx, conn, "waiters/lock", lease.ID)
			return err
		},
		"waiters/election": func() error { return lockservice.Campaign(ctx, conn, "waiters/election", lease.ID) },
	}
	results := make(chan error, len(waiters))
	for name, acquire := range waiters {
		if _, err := admin.Put(ctx, name+"/holder", ""); err != nil {
			return err
		}
		go func() {
			first := acquire()
			for err := first; err != nil && ctx.Err() == nil; err = acquire() {
			}
			results <- first
		}()
	}
	keys := func() int {
		resp, err := admin.Get(ctx, "waiters/", clientv3.WithPrefix())
		if err != nil {
			return -1
		}
		return len(resp.Kvs)
	}
	for keys() != 2*len(waiters) && wait.For(ctx, pace) == nil {
	}

	leader, err := c.Leader(ctx)
	if err != nil {
		return err
	}
	leader.Isolate()
	// Nothing is to happen in this time, which outlasts an election and a client's verdict.
	errs := []error{wait.For(ctx, 5*time.Second)}
	for name := range waiters {
		_, err := admin.Delete(ctx, name+"/holder")
		errs = append(errs, err)
	}
	errs = append(errs, c.Heal(ctx))
	for range waiters {
		if err := <-results; err != nil {
			errs = append(errs, fmt.Errorf("%w: a waiter was given up: %w", ErrLock, err))
		}
	}
	if left := keys(); left != len(waiters) {
		errs = append(errs, fmt.Errorf("%w: %d holders have %d keys", ErrLock, len(waiters), left))
	}
	return errors.Join(errs...)
}
