package load

import (
	"context"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Spread returns a client that gives each Get, Put and Txn to the next of clients, so
// that one [Run] can drive a fleet. It has no watches or leases, and closing it
// leaves the clients open.
func Spread(clients []*clientv3.Client) *clientv3.Client {
	cli := clientv3.NewCtxClient(context.Background())
	cli.KV = &spreadKV{KV: clients[0], clients: clients}
	return cli
}

type spreadKV struct {
	clientv3.KV
	clients []*clientv3.Client
	turn    atomic.Uint64
}

func (s *spreadKV) next() clientv3.KV { return s.clients[s.turn.Add(1)%uint64(len(s.clients))] }

func (s *spreadKV) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	return s.next().Get(ctx, key, opts...)
}

func (s *spreadKV) Put(ctx context.Context, key, value string, opts ...clientv3.OpOption) (*clientv3.PutResponse, error) {
	return s.next().Put(ctx, key, value, opts...)
}

func (s *spreadKV) Txn(ctx context.Context) clientv3.Txn { return s.next().Txn(ctx) }
