package client_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/wait"
	"github.com/outrigger/outrigger/tests/fake"
)

const (
	get = pb.KV_Range_FullMethodName
	put = pb.KV_Put_FullMethodName
)

// rig is a fake cluster in a synctest bubble, which fails if a goroutine outlives the test.
type rig struct {
	*testing.T
	cluster *fake.Cluster
	// leader leads at the start.
	leader, follower, other *fake.Member
	cfg                     clientv3.Config
	cli                     *clientv3.Client
}

func simulate(t *testing.T, test func(*rig)) { simulateWith(t, fake.Config{}, test) }

func simulateWith(t *testing.T, cfg fake.Config, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		c := fake.New(t, cfg)
		test(&rig{T: t, cluster: c, leader: c.Members[0], follower: c.Members[1], other: c.Members[2], cfg: c.ClientConfig()})
	})
}

// open makes a client without waiting for the cluster.
func (r *rig) open(opts ...client.Option) {
	r.Helper()
	cli, err := client.New(r.cfg, opts...)
	r.must(err)
	r.Cleanup(func() { _ = cli.Close() })
	r.cli = cli
}

// connect makes a client and lets it settle.
func (r *rig) connect(opts ...client.Option) {
	r.Helper()
	r.open(opts...)
	r.must(client.WaitReady(r.within(time.Second), r.cli))
	time.Sleep(time.Second)
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) expect(ok bool, format string, args ...any) {
	r.Helper()
	if !ok {
		r.Errorf(format, args...)
	}
}

func (r *rig) within(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(r.Context(), d)
	r.Cleanup(cancel)
	return ctx
}

func (r *rig) state(m *fake.Member) health.State {
	r.Helper()
	for _, known := range client.Health(r.cli).Members {
		if known.Endpoint == m.Endpoint {
			return known.State
		}
	}
	r.Fatalf("%s is not listed", m.Endpoint)
	return 0
}

// read starts 50 Gets a second for d, none of which may fail, and returns the slowest's duration.
func (r *rig) read(d time.Duration, opts ...clientv3.OpOption) (slowest time.Duration) {
	r.Helper()
	const gap = 20 * time.Millisecond
	took, errs := make([]time.Duration, d/gap), make([]error, d/gap)
	var calls sync.WaitGroup
	for i := range took {
		calls.Go(func() {
			start := time.Now()
			_, errs[i] = r.cli.Get(r.within(5*time.Second), "k", opts...)
			took[i] = time.Since(start)
		})
		time.Sleep(gap)
	}
	calls.Wait()
	for i := range took {
		r.must(errs[i])
		slowest = max(slowest, took[i])
	}
	return slowest
}

// on hooks one method and serves the rest.
func on(method string, hook fake.Hook) fake.Hook {
	return func(ctx context.Context, c fake.Call) (any, error) {
		if c.Method == method {
			return hook(ctx, c)
		}
		return c.Serve()
	}
}

func failWith(err error) fake.Hook {
	return func(context.Context, fake.Call) (any, error) { return nil, err }
}

func holdFor(d time.Duration) fake.Hook {
	return func(ctx context.Context, c fake.Call) (any, error) {
		if err := wait.For(ctx, d); err != nil {
			return nil, err
		}
		return c.Serve()
	}
}
