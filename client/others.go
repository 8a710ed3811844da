package client

import (
	"cmp"
	"context"
	"math"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// Configure returns a Config for code that calls clientv3.New itself, such as
// kubernetes.New. The clients made from it, however many, behave like those of [New].
//
// Set all fields before the call. [Health] and [WaitReady] find their way through
// the Context of the result, so a Context set afterwards must derive from that one.
func Configure(cfg clientv3.Config, opts ...Option) (clientv3.Config, error) {
	cfg, _, err := wire(cfg, opts)
	return cfg, err
}

// defaultMaxSend is clientv3's limit: etcd's default request size, and room for overhead.
const defaultMaxSend = 2 << 20

// Dial returns a connection for generated stubs and other etcd clients, with the
// failover, login and message limits of a client from [New]. Closing it frees everything.
func Dial(cfg clientv3.Config, opts ...Option) (*grpc.ClientConn, error) {
	limits := grpc.WithDefaultCallOptions(
		grpc.MaxCallSendMsgSize(cmp.Or(max(cfg.MaxCallSendMsgSize, 0), defaultMaxSend)),
		grpc.MaxCallRecvMsgSize(cmp.Or(max(cfg.MaxCallRecvMsgSize, 0), math.MaxInt32)),
	)
	ctx, cancel := context.WithCancel(cmp.Or(cfg.Context, context.Background()))
	cfg.Context = ctx
	forStubs := func(s *settings) error {
		s.streams, s.dialDefaults = nil, []grpc.DialOption{limits}
		return nil
	}
	cli, c, err := connect(cfg, append([]Option{forStubs}, opts...))
	if err != nil {
		cancel()
		return nil, err
	}
	c.pool.OnClose(cancel) // ends clientv3's auto-sync
	return cli.ActiveConnection(), nil
}
