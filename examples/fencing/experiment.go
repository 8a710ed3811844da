package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/etcdtest"
)

const (
	workers     = 5
	ttl         = 2 * time.Second
	pauseLength = 3500 * time.Millisecond
	// work is the time between a holder's read and its write, and pauseEvery how many holds pass between pauses.
	work       = 100 * time.Millisecond
	pauseEvery = 25
)

// experiment is one lock's run, and its result. Both locks get a plain clientv3.
type experiment struct {
	name      string
	newLocker func(*clientv3.Client) (locker, error)

	mu                           sync.Mutex
	acknowledged                 []string
	holds, pauses, refused, lost int
}

func (e *experiment) run(ctx context.Context, c *etcdtest.Cluster, duration time.Duration) error {
	var running sync.WaitGroup
	errs := make([]error, workers)
	end := time.Now().Add(duration)
	for id := range workers {
		running.Go(func() { errs[id] = e.work(ctx, c.Endpoints(), id, end) })
	}
	running.Wait()
	final, err := e.read(ctx, c.Admin())
	for _, element := range e.acknowledged {
		if !slices.Contains(final, element) {
			e.lost++
		}
	}
	return errors.Join(err, errors.Join(errs...))
}

func (e *experiment) read(ctx context.Context, cli *clientv3.Client) ([]string, error) {
	resp, err := cli.Get(ctx, e.name)
	if err != nil || len(resp.Kvs) == 0 {
		return nil, err
	}
	return strings.Fields(string(resp.Kvs[0].Value)), nil
}

func (e *experiment) work(ctx context.Context, endpoints []string, id int, end time.Time) error {
	var process pausable
	cli, err := clientv3.New(clientv3.Config{
		Endpoints: endpoints, Context: ctx, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithContextDialer(process.dial)},
	})
	if err != nil {
		return err
	}
	defer cli.Close()
	withLock, err := e.newLocker(cli)
	for n := 0; err == nil && time.Now().Before(end); n, err = n+1, ctx.Err() {
		element, updated := fmt.Sprintf("%d.%d", id, n), false
		err := withLock(ctx, e.name, func() (string, error) {
			set, err := e.read(ctx, cli)
			if time.Sleep(work); e.duePause() {
				process.pause(pauseLength)
			}
			updated = err == nil
			return strings.Join(append(set, element), " "), err
		})
		e.mu.Lock()
		if err == nil {
			e.acknowledged = append(e.acknowledged, element)
		} else if updated {
			e.refused++
		}
		e.mu.Unlock()
	}
	return err
}

func (e *experiment) duePause() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.holds++
	due := e.holds%pauseEvery == 3
	if due {
		e.pauses++
	}
	return due
}

// pausable stands in for a process that is stopped: during a pause its work stands
// still and nothing leaves it, lease renewals included.
type pausable struct{ running sync.RWMutex }

func (p *pausable) pause(d time.Duration) {
	p.running.Lock()
	defer p.running.Unlock()
	time.Sleep(d)
}

func (p *pausable) dial(ctx context.Context, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	return pausableConn{conn, p}, err
}

type pausableConn struct {
	net.Conn
	process *pausable
}

func (c pausableConn) Write(b []byte) (int, error) {
	c.process.running.RLock()
	defer c.process.running.RUnlock()
	return c.Conn.Write(b)
}
