package checker

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/lock"
)

// lockTTL outlasts a leader that is cut off. One that finds a lease expired just as it steps
// down revokes it on its return, whatever its successor has confirmed.
const lockTTL = 3 * time.Second

// locks has its workers take turns at one lock, and write their token under its guard.
// Now and then a holder crashes, and its guard is used again later.
type locks struct {
	*run
	ctx context.Context

	mu       sync.Mutex
	sessions map[int]*lock.Session
	// latest is the hold with the highest token so far, and crashed those never released.
	latest    *lock.Held
	crashed   []*lock.Held
	anomalies []error
}

func newLocks(ctx context.Context, r *run) *locks {
	return &locks{run: r, ctx: ctx, sessions: map[int]*lock.Session{}}
}

// name is outside the watchers' prefix: the journal does not know these keys.
func (l *locks) name() string { return "locks/" + l.prefix + "lock" }

func (l *locks) fail(format string, args ...any) {
	l.anomalies = append(l.anomalies, fmt.Errorf("%w: %s", ErrLock, fmt.Sprintf(format, args...)))
}

func (l *locks) step(ctx context.Context, w *worker) {
	l.mu.Lock()
	if l.sessions[w.id] == nil {
		l.sessions[w.id], _ = lock.NewSession(w.cli, lockTTL) // it ends with the client
	}
	session, stale := l.sessions[w.id], l.crashed
	l.mu.Unlock()

	switch choice := w.random.IntN(100); {
	case choice == 0:
		l.crash(ctx)
	case choice < 10 && len(stale) > 0:
		l.writeAs(ctx, w.cli, stale[w.random.IntN(len(stale))])
	default:
		acquire := session.Lock
		if choice < 25 {
			acquire = session.TryLock
		}
		if held, err := acquire(ctx, l.name()); err == nil {
			l.won(held)
			l.writeAs(ctx, w.cli, held)
			_ = held.Release(ctx) // the session keeps trying
		}
	}
}

// crash takes the lock through a client of its own, and closes that without a release.
func (l *locks) crash(ctx context.Context) {
	cli, err := l.cfg.Connect()
	if err != nil {
		return
	}
	defer cli.Close()
	session, _ := lock.NewSession(cli, lockTTL)
	if held, err := session.Lock(ctx, l.name()); err == nil {
		l.won(held)
		l.mu.Lock()
		defer l.mu.Unlock()
		l.crashed = append(l.crashed, held)
	}
}

// won checks that of any two holds, the one with the lower token has ended.
func (l *locks) won(held *lock.Held) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.journal.count(func(r *Report) { r.Holds++ })
	earlier := l.latest
	switch {
	case earlier == nil:
		l.latest = held
		return
	case held.Token() > earlier.Token():
		l.latest = held
	default:
		earlier = held
	}
	// A leader that wakes from a pause, or whose clock races, may revoke live leases, which no
	// holder can foresee. The token must still fence that holder off, and writeAs checks that it does.
	if at := l.leasesUnsound.Load(); earlier.Context().Err() == nil && (at == nil || time.Since(*at) > lockTTL) {
		l.fail("token %d still counts itself the holder beside %d", earlier.Token(), l.latest.Token())
	}
}

func (l *locks) writeAs(ctx context.Context, cli *clientv3.Client, held *lock.Held) {
	put := clientv3.OpPut("locks/"+l.prefix+"guarded", fmt.Sprint(held.Token()), clientv3.WithPrevKV())
	l.mu.Lock()
	superseded := l.latest.Token() > held.Token()
	l.mu.Unlock()
	resp, err := cli.Txn(ctx).If(held.Guard()).Then(put).Commit()
	if err != nil || !resp.Succeeded {
		return
	}
	before, _ := strconv.ParseInt(string(resp.Responses[0].GetResponsePut().GetPrevKv().GetValue()), 10, 64)
	if superseded || lock.Token(before) > held.Token() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.fail("token %d wrote after a later holder had the lock; the last write was by %d", held.Token(), before)
	}
}

// check takes the lock once more. The workers' sessions are still alive, so a key that
// one of them left behind would block it.
func (l *locks) check() error {
	ctx, cancel := context.WithTimeout(l.ctx, time.Minute)
	defer cancel()
	for _, session := range l.sessions {
		held, err := session.Lock(ctx, l.name())
		if err != nil {
			l.fail("the lock cannot be had after the faults: %v", err)
			break
		}
		l.won(held)
		l.anomalies = append(l.anomalies, held.Release(ctx))
	}
	return errors.Join(l.anomalies...)
}
