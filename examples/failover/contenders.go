package main

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/load"
)

// deadline limits each call of the workload.
const deadline = 5 * time.Second

// A contender is a way to make a client.
type contender struct {
	name, description string
	connect           func(clientv3.Config) (*clientv3.Client, error)
	// notApplied recognises errors that promise a write did not happen. It is
	// nil for a client that makes no such promise.
	notApplied func(error) bool
}

func contenders() []contender {
	return []contender{
		{
			name:        "clientv3",
			description: "the official client, with its defaults",
			connect:     clientv3.New,
		},
		{
			name:        "tuned",
			description: "clientv3 with keepalive, require-leader and 500 ms per try of a read",
			connect:     func(cfg clientv3.Config) (*clientv3.Client, error) { return clientv3.New(load.Tuned(cfg)) },
		},
		{
			name:        "Outrigger",
			description: "this library, with its defaults",
			connect:     func(cfg clientv3.Config) (*clientv3.Client, error) { return client.New(cfg) },
			notApplied:  notApplied,
		},
		{
			name:        "exactly-once",
			description: "this library, with WithExactlyOnceWrites",
			connect: func(cfg clientv3.Config) (*clientv3.Client, error) {
				return client.New(cfg, client.WithExactlyOnceWrites("receipts"))
			},
			notApplied: notApplied,
		},
	}
}

func notApplied(err error) bool { return retry.OutcomeOf(err) == retry.NotApplied }

// A runner is a contender at work.
type runner struct {
	contender
	cli  *clientv3.Client
	load *load.Run
}

func (c contender) start(ctx context.Context, endpoints []string) (*runner, error) {
	connect := func() (*clientv3.Client, error) {
		return c.connect(clientv3.Config{Endpoints: endpoints, Logger: zap.NewNop()})
	}
	cli, err := connect()
	if err != nil {
		return nil, err
	}
	run, err := load.Start(ctx, cli, load.Config{Deadline: deadline})
	if err != nil {
		cli.Close()
		return nil, err
	}
	r := &runner{contender: c, cli: cli, load: run}
	if err := run.WatchEveryMember(ctx, len(endpoints), connect); err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *runner) close() {
	r.load.Close()
	r.cli.Close()
}
