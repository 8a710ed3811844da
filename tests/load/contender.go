package load

import (
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/retry"
)

// A Contender is a way to make a client.
type Contender struct {
	Name    string
	Connect func(clientv3.Config) (*clientv3.Client, error)
	// NotApplied recognises errors that promise a write did not happen. It is
	// nil for a client that makes no such promise.
	NotApplied func(error) bool
}

// Stock is clientv3 with its defaults.
func Stock() Contender { return Contender{Name: "clientv3", Connect: clientv3.New} }

// Outrigger is this library.
func Outrigger(opts ...client.Option) Contender {
	connect := func(cfg clientv3.Config) (*clientv3.Client, error) { return client.New(cfg, opts...) }
	return Contender{"Outrigger", connect, NotApplied}
}

// NotApplied tells whether an error of Outrigger's promises that its write did not happen.
func NotApplied(err error) bool { return retry.OutcomeOf(err) == retry.NotApplied }

// Start puts the workload on a new client, with a watch that starts on each endpoint's
// member. Closing the run closes its clients.
func (c Contender) Start(ctx context.Context, cfg clientv3.Config, work Config) (*Run, error) {
	cli, err := c.Connect(cfg)
	if err != nil {
		return nil, err
	}
	r, err := Start(ctx, cli, work)
	if err != nil {
		cli.Close()
		return nil, err
	}
	r.own(cli)
	if err := r.WatchEveryMember(ctx, len(cfg.Endpoints), func() (*clientv3.Client, error) { return c.Connect(cfg) }); err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

const readTryLimit = 500 * time.Millisecond

// Tuned is clientv3 with the settings that help it most when a member
// fails: keepalive every 10 s with a 1 s timeout, reconnect backoff capped at
// 1 s, require-leader on every call, and 500 ms per try of a read.
func Tuned() Contender {
	return Contender{Name: "tuned clientv3", Connect: func(cfg clientv3.Config) (*clientv3.Client, error) { return clientv3.New(tune(cfg)) }}
}

func tune(cfg clientv3.Config) clientv3.Config {
	reconnect := backoff.DefaultConfig
	reconnect.MaxDelay = time.Second
	cfg.DialKeepAliveTime, cfg.DialKeepAliveTimeout = 10*time.Second, time.Second
	cfg.DialOptions = append(slices.Clip(cfg.DialOptions),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 20 * time.Second}),
		grpc.WithChainUnaryInterceptor(tuneCall),
		grpc.WithChainStreamInterceptor(tuneStream),
	)
	return cfg
}

// tuneCall runs under clientv3's retry loop, which tries again when the limit
// passes. It would re-send a write too, so writes get no limit.
func tuneCall(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if method == pb.KV_Range_FullMethodName {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, readTryLimit)
		defer cancel()
	}
	return invoke(clientv3.WithRequireLeader(ctx), method, req, reply, conn, opts...)
}

func tuneStream(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return open(clientv3.WithRequireLeader(ctx), desc, conn, method, opts...)
}
