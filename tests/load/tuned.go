package load

import (
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

const readTryLimit = 500 * time.Millisecond

// Tuned returns cfg with the settings that help clientv3 most when a member
// fails: keepalive every 10 s with a 1 s timeout, reconnect backoff capped at
// 1 s, require-leader on every call, and 500 ms per try of a read.
func Tuned(cfg clientv3.Config) clientv3.Config {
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
