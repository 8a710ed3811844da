package load

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/etcdtest"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startCluster(t *testing.T, size int) *etcdtest.Cluster {
	c, err := etcdtest.Start(t.Context(), etcdtest.Config{Size: size})
	must(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

func connect(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	cfg.Logger = zap.NewNop()
	cli, err := clientv3.New(cfg)
	must(t, err)
	t.Cleanup(func() { cli.Close() })
	return cli
}

func startRun(t *testing.T, cfg clientv3.Config) *Run {
	run, err := Start(t.Context(), connect(t, cfg), Config{})
	must(t, err)
	t.Cleanup(run.Close)
	return run
}

func eventually(t *testing.T, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the condition never held")
		}
	}
}

func TestVerifyCatchesLyingClients(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	refused, unknown := errors.New("refused"), errors.New("unknown")
	const put, txn = pb.KV_Put_FullMethodName, pb.KV_Txn_FullMethodName
	twice := func(send func() error, _ any) error { _ = send(); return send() }
	denied := func(send func() error, _ any) error { _ = send(); return refused }
	for _, tc := range []struct {
		name, method string
		tamper       func(send func() error, reply any) error
		want         error
	}{
		{"honest refusal", put, func(func() error, any) error { return refused }, nil},
		{"lost reply", txn, func(send func() error, _ any) error { _ = send(); return unknown }, nil},
		{"repeated put", put, twice, ErrAppliedTwice},
		{"repeated swap", txn, twice, ErrDenied},
		{"denied put", put, denied, ErrDenied},
		{"denied swap", txn, denied, ErrDenied},
		{"invented success", put, func(_ func() error, reply any) error {
			reply.(*pb.PutResponse).Header = &pb.ResponseHeader{Revision: 1}
			return nil
		}, ErrLost},
	} {
		t.Run(tc.name, func(t *testing.T) {
			var armed atomic.Bool
			intercept := func(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				send := func() error { return invoke(ctx, method, req, reply, conn, opts...) }
				if method == tc.method && armed.CompareAndSwap(true, false) {
					return tc.tamper(send, reply)
				}
				return send()
			}
			run := startRun(t, clientv3.Config{Endpoints: c.Endpoints(), DialOptions: []grpc.DialOption{grpc.WithChainUnaryInterceptor(intercept)}})
			armed.Store(true)
			eventually(t, func() bool { return !armed.Load() })
			run.Stop()
			// Later writes must not hide the evidence.
			for _, call := range run.Calls(time.Time{}, time.Time{}) {
				if call.Kind != Get {
					_, err := c.Admin().Put(t.Context(), call.key, "later")
					must(t, err)
				}
			}
			err := run.Verify(t.Context(), c.Admin(), func(err error) bool { return errors.Is(err, refused) })
			if !errors.Is(err, tc.want) {
				t.Errorf("got %v, want %v", err, tc.want)
			}
		})
	}
}

func TestTunedClientAndGaugeUnderFaults(t *testing.T) {
	t.Parallel()
	c, ctx, open := startCluster(t, 3), t.Context(), time.Time{}
	run := startRun(t, tune(clientv3.Config{Endpoints: c.Endpoints()}))
	gauge, err := StartGauge(c)
	must(t, err)
	defer gauge.Close()

	follower, err := c.Follower(ctx)
	must(t, err)
	follower.Blackhole()
	eventually(t, func() bool {
		for _, call := range run.Calls(open, open) {
			if call.Kind == Get && !call.Pending && call.Err == nil && call.Duration >= readTryLimit {
				return true // a read was tried again on another member
			}
		}
		return false
	})
	if s := run.Summary(open, open); s.Put.Pending < 2 {
		t.Errorf("calls did not pile up on the silent member:\n%v", s)
	}
	must(t, c.Heal(ctx))

	leader, err := c.Leader(ctx)
	must(t, err)
	killed := time.Now()
	must(t, leader.Kill())
	must(t, c.Heal(ctx))
	run.Close()
	must(t, run.Verify(ctx, c.Admin(), nil))
	if gap := gauge.Gap(killed, time.Now()); gap < 100*time.Millisecond || gap > time.Since(killed) {
		t.Errorf("the election measured %v", gap)
	}
}

func TestLongestWait(t *testing.T) {
	at := func(ms int64) time.Time { return time.UnixMilli(ms) }
	// The read started at 5 answers late, and proves nothing about later moments.
	served := []span{{at(0), at(1)}, {at(10), at(11)}, {at(5), at(500)}, {at(900), at(1010)}, {at(1020), at(1021)}}
	for _, tc := range []struct{ from, to, now, want int64 }{
		{0, 1030, 1030, 1000},
		{0, 10, 1030, 11},
		{0, 20, 1030, 1000},
		{600, 1030, 1030, 410},
		{1020, 3020, 3020, 2000},
	} {
		if got := longestWait(served, at(tc.from), at(tc.to), at(tc.now)); got.Milliseconds() != tc.want {
			t.Errorf("%+v: got %v", tc, got)
		}
	}
}

func TestSummarize(t *testing.T) {
	calls := []Call{{Kind: Put, Duration: time.Second, Err: context.DeadlineExceeded}}
	for ms := range time.Duration(200) {
		calls = append(calls, Call{Kind: Get, Duration: (ms + 1) * time.Millisecond})
	}
	s := Summarize(calls)
	if s.Calls != 201 || s.Failed != 1 || s.Put.Failed != 1 || s.Slowest != time.Second || s.Get.P99 != 198*time.Millisecond || s.Swap.Calls != 0 {
		t.Errorf("got\n%v", s)
	}
}
