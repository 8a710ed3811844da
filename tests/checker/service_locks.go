package checker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/wait"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/lockservice"
)

const (
	// serviceTTL outlasts a run, so that no hold ends but by its holder's doing.
	serviceTTL = time.Hour
	// serviceWait outlasts any fault.
	serviceWait = 20 * time.Second
)

// serviceLocks has its workers take turns at one lock of etcd's lock service.
type serviceLocks struct {
	*run
	ctx context.Context

	mu        sync.Mutex
	leases    map[int]clientv3.LeaseID
	holders   int
	anomalies []error
}

func newServiceLocks(ctx context.Context, r *run) *serviceLocks {
	return &serviceLocks{run: r, ctx: ctx, leases: map[int]clientv3.LeaseID{}}
}

func (l *serviceLocks) locked(f func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f()
}

func (l *serviceLocks) step(ctx context.Context, w *worker) {
	var lease clientv3.LeaseID
	l.locked(func() { lease = l.leases[w.id] })
	if lease == 0 {
		if granted, err := w.cli.Grant(ctx, int64(serviceTTL.Seconds())); err == nil {
			l.locked(func() { l.leases[w.id] = granted.ID })
		}
		return
	}
	if l.takeTurn(w, lease) == nil {
		return
	}
	// The server may still delete the key, so the manual asks for another lease.
	l.locked(func() { delete(l.leases, w.id) })
	for l.ctx.Err() == nil {
		ctx, cancel := context.WithTimeout(l.ctx, callTimeout)
		_, err := w.cli.Revoke(ctx, lease)
		cancel()
		if err == nil || errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return
		}
		_ = wait.For(l.ctx, pace)
	}
}

func (l *serviceLocks) takeTurn(w *worker, lease clientv3.LeaseID) error {
	ctx, cancel := context.WithTimeout(l.ctx, serviceWait)
	defer cancel()
	ctx, recorder := retry.WithRecorder(ctx)
	key, err := lockservice.Lock(ctx, w.cli.ActiveConnection(), "locks/"+l.prefix+"service", lease)
	if err != nil {
		cancelled := slices.ContainsFunc(recorder.Last().Attempts, func(a retry.Attempt) bool { return status.Code(a.Err) == codes.Canceled })
		if cancelled && ctx.Err() == nil {
			l.fail("the client gave up on a Lock that its caller still waited for: %v", err)
		}
		return err
	}

	var holders int
	l.locked(func() { l.holders++; holders = l.holders })
	if holders > 1 {
		l.fail("%d parties hold the lock service's lock", holders)
	}
	l.journal.count(func(r *Report) { r.ServiceHolds++ })
	// The hold lasts for as long as a read takes, which in a fault is long.
	if resp, err := w.cli.Get(ctx, key); err == nil && len(resp.Kvs) == 0 {
		l.fail("the key %s of a holder is gone", key)
	}
	_ = wait.For(ctx, w.random.N(4*pace))
	l.locked(func() { l.holders-- })
	return lockservice.Unlock(ctx, w.cli.ActiveConnection(), key)
}

func (l *serviceLocks) fail(format string, args ...any) {
	l.locked(func() { l.anomalies = append(l.anomalies, fmt.Errorf("%w: %s", ErrLock, fmt.Sprintf(format, args...))) })
}

func (l *serviceLocks) check() error {
	if l.journal.report().ServiceHolds == 0 {
		return fmt.Errorf("%w: the lock service", ErrNoProgress)
	}
	return errors.Join(l.anomalies...)
}
