package client_test

import (
	"context"
	"runtime/metrics"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/internal/pool"
)

func TestChoosingAMemberAllocatesNothing(t *testing.T) {
	underEachPolicy(t, func(r *rig) {
		conn := r.cli.ActiveConnection()
		pools := pool.PerChannel[*pool.Pool]{New: func(_ *grpc.ClientConn, p *pool.Pool) *pool.Pool { return p }}
		p, err := pools.Find(r.Context(), conn, nil, func(ctx context.Context) error {
			return conn.Invoke(ctx, pool.FindMethod, &emptypb.Empty{}, &emptypb.Empty{})
		})
		r.must(err)
		for _, need := range []balancer.Need{balancer.Read, balancer.LocalRead, balancer.Write, balancer.Stream} {
			var chosen *pool.Conn
			allocations := testing.AllocsPerRun(1000, func() { chosen = p.Choose(pool.Route{Need: need}) })
			r.expect(chosen != nil && allocations == 0, "need %d: chose %v with %v allocations", need, chosen != nil, allocations)
		}
	})
}

// The count includes the servers' goroutines, so clientv3 sets the baseline.
func TestPromptCallsStartNoGoroutine(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect()
		stock, err := clientv3.New(r.cfg)
		r.must(err)
		defer func() { r.must(stock.Close()) }()
		ours, theirs := r.goroutinesPerCall(r.cli), r.goroutinesPerCall(stock)
		r.expect(ours < theirs+0.1, "%.2f goroutines per call, against clientv3's %.2f", ours, theirs)
	})
}

func (r *rig) goroutinesPerCall(kv clientv3.KV) float64 {
	const pairs = 500
	before := goroutinesCreated()
	for range pairs {
		_, err := kv.Get(r.Context(), "k")
		r.must(err)
		_, err = kv.Put(r.Context(), "k", "v")
		r.must(err)
	}
	return float64(goroutinesCreated()-before) / (2 * pairs)
}

func goroutinesCreated() uint64 {
	sample := []metrics.Sample{{Name: "/sched/goroutines-created:goroutines"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}
