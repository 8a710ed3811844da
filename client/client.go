// Package client makes etcd clients that ride through member failures.
//
// Replace clientv3.New(cfg) with [New](cfg). The result is a real
// *clientv3.Client whose calls avoid members that are frozen, cut off or slow,
// and whose writes are never applied twice.
package client

import (
	"context"
	"errors"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/backlog"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
)

// New is a drop-in replacement for clientv3.New. Like it, New waits for the cluster
// only if it has to log in or to check versions; see [WaitReady].
func New(cfg clientv3.Config, opts ...Option) (*clientv3.Client, error) {
	cli, _, err := connect(cfg, opts)
	if err == nil {
		cli.Watcher = backlog.Limit(cli.Watcher)
	}
	return cli, err
}

func connect(cfg clientv3.Config, opts []Option) (*clientv3.Client, *connection, error) {
	if len(cfg.DialOptions) == 0 { // nothing can then read a call's context below the client
		opts = append([]Option{WithReadBatching()}, opts...)
	}
	cfg, w, err := wire(cfg, opts)
	if err != nil {
		return nil, nil, err
	}
	cli, err := clientv3.New(cfg)
	if err != nil {
		return nil, nil, err
	}
	c, err := w.find(cli.Ctx(), cli.ActiveConnection())
	if err != nil {
		return nil, nil, errors.Join(err, cli.Close())
	}
	c.login.follow(cli)
	c.pool.Start()
	return cli, c, nil
}

// Health returns what the client knows of each member and of the cluster. It sends
// nothing. The snapshot is empty if cli is closed or is not Outrigger's.
func Health(cli *clientv3.Client) health.Snapshot {
	if w := wiringOf(cli); w != nil {
		if p := w.binding.Claim(cli.ActiveConnection()); p != nil {
			return p.Snapshot()
		}
	}
	return health.Snapshot{}
}

// WaitReady waits until a member proves quorum. If ctx ends first, the error wraps
// the context's and gives the reason for each endpoint.
func WaitReady(ctx context.Context, cli *clientv3.Client) error {
	w := wiringOf(cli)
	if w == nil {
		return errors.New("outrigger: the client was not made by this package")
	}
	c, err := w.find(cli.Ctx(), cli.ActiveConnection())
	if err != nil {
		return err
	}
	p := c.pool
	if _, err = p.Await(ctx, pool.Route{Need: rpc.NeedWrite}); err == nil {
		return nil
	}
	if ctx.Err() != nil {
		err = ctx.Err()
	}
	return fmt.Errorf("outrigger: etcd is not ready: %w: %v", err, p.Snapshot())
}

func wiringOf(cli *clientv3.Client) *wiring {
	if cli.ActiveConnection() == nil {
		return nil
	}
	w, _ := cli.Ctx().Value(wiringKey{}).(*wiring)
	return w
}
