package load

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Leases keeps a number of leases alive, each with one key. A lease that is
// lost is counted and replaced, so that a later fault finds as many.
type Leases struct {
	cli     *clientv3.Client
	prefix  string
	ttl     int64
	stop    context.CancelFunc
	keepers sync.WaitGroup

	mu   sync.Mutex // guards the fields below
	held map[clientv3.LeaseID]bool
	lost []time.Time
}

// HoldLeases grants count leases of ttl seconds, with keys under prefix. The context
// bounds only the start; they are renewed until Close.
func HoldLeases(ctx context.Context, cli *clientv3.Client, prefix string, count int, ttl int64) (*Leases, error) {
	keeping, stop := context.WithCancel(cli.Ctx())
	l := &Leases{cli: cli, prefix: prefix, ttl: ttl, stop: stop, held: map[clientv3.LeaseID]bool{}}
	granters := make([]error, 1+count/400) // one at a time is too slow for thousands
	var granting sync.WaitGroup
	for first := range granters {
		granting.Go(func() {
			for i := first; i < count; i += len(granters) {
				id, err := l.grant(ctx)
				if err != nil {
					granters[first] = fmt.Errorf("grant a lease: %w", err)
					return
				}
				l.keepers.Go(func() { l.keep(keeping, id) })
			}
		})
	}
	granting.Wait()
	if err := errors.Join(granters...); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

func (l *Leases) grant(ctx context.Context) (clientv3.LeaseID, error) {
	lease, err := l.cli.Grant(ctx, l.ttl)
	if err != nil {
		return 0, err
	}
	if _, err := l.cli.Put(ctx, l.prefix+strconv.FormatInt(int64(lease.ID), 16), "", clientv3.WithLease(lease.ID)); err != nil {
		return 0, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held[lease.ID] = true
	return lease.ID, nil
}

func (l *Leases) keep(ctx context.Context, id clientv3.LeaseID) {
	for ctx.Err() == nil {
		if renewals, err := l.cli.KeepAlive(ctx, id); err == nil {
			for range renewals { // only the closing matters
			}
		}
		if ctx.Err() == nil {
			l.lose(id)
			id = l.replace(ctx)
		}
	}
}

// replace tries once a second, until it has a lease or ctx ends.
func (l *Leases) replace(ctx context.Context) clientv3.LeaseID {
	for ctx.Err() == nil {
		try, cancel := context.WithTimeout(ctx, time.Second)
		id, err := l.grant(try)
		if err == nil {
			cancel()
			return id
		}
		<-try.Done()
		cancel()
	}
	return clientv3.NoLease
}

func (l *Leases) lose(id clientv3.LeaseID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.held[id] {
		delete(l.held, id)
		l.lost = append(l.lost, time.Now())
	}
}

// Audit counts as lost each lease whose key is gone, although its channel is open.
func (l *Leases) Audit(ctx context.Context, kv clientv3.KV) error {
	l.mu.Lock()
	missing := maps.Clone(l.held)
	l.mu.Unlock()
	keys, err := kv.Get(ctx, l.prefix, clientv3.WithPrefix())
	if err != nil {
		return fmt.Errorf("read the keys of the leases: %w", err)
	}
	for _, key := range keys.Kvs {
		delete(missing, clientv3.LeaseID(key.Lease))
	}
	for id := range missing {
		l.lose(id)
	}
	return nil
}

// Lost returns the number of leases found lost in [from, to): by the closing of
// the KeepAlive channel, or by Audit. A zero time leaves that end open.
func (l *Leases) Lost(from, to time.Time) (count int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, at := range l.lost {
		if !at.Before(from) && (to.IsZero() || at.Before(to)) {
			count++
		}
	}
	return count
}

// Close ends the renewals. The leases then expire without counting as lost.
func (l *Leases) Close() {
	l.stop()
	l.keepers.Wait()
	l.mu.Lock()
	defer l.mu.Unlock()
	clear(l.held)
}
