package tests

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
)

// BenchmarkFalseAlarms runs the standard load on a healthy cluster under conditions
// that look like trouble. It fails on an ejection, or on 2% more requests than calls.
func BenchmarkFalseAlarms(b *testing.B) {
	megabyte := strings.Repeat("x", 1<<20)
	conditions := []struct {
		name    string
		prepare func(*testing.B, *etcdtest.Cluster)
		// beside runs next to the load at the given interval, and makes one call.
		beside   func(context.Context, *clientv3.Client, int) error
		interval time.Duration
	}{
		{name: "plain"},
		{name: "80ms-round-trip", prepare: func(_ *testing.B, c *etcdtest.Cluster) {
			for _, m := range c.Members() {
				m.Delay(40 * time.Millisecond)
			}
		}},
		{name: "cpu-saturated", prepare: saturateCPU},
		{name: "1MB-values", interval: 100 * time.Millisecond, beside: func(ctx context.Context, cli *clientv3.Client, i int) (err error) {
			if i%2 == 0 {
				_, err = cli.Put(ctx, "large", megabyte)
			} else {
				_, err = cli.Get(ctx, "large")
			}
			return err
		}},
		{name: "100k-key-ranges", prepare: fillKeys, interval: time.Second, beside: func(ctx context.Context, cli *clientv3.Client, _ int) error {
			_, err := cli.Get(ctx, "many/", clientv3.WithPrefix())
			return err
		}},
	}
	for _, condition := range conditions {
		b.Run(condition.name, func(b *testing.B) {
			c := startCluster(b, etcdtest.Config{})
			if condition.prepare != nil {
				condition.prepare(b, c)
			}
			core, logs := observer.New(zap.WarnLevel)
			cfg := configFor(c)
			cfg.Logger = zap.New(core)
			cli := connect(b, cfg)
			run := must(load.Start(b.Context(), cli, load.Config{NoWatch: true, Leases: -1}))
			defer run.Close()

			before, start, calls := requestsServed(b, c), time.Now(), 0
			for end := start.Add(time.Duration(*faultSeconds) * time.Second); time.Now().Before(end); {
				if condition.beside == nil {
					awaitCalls(b, run, 200)
					continue
				}
				require.NoError(b, condition.beside(bounded(b), cli, calls))
				calls++
				time.Sleep(condition.interval)
			}
			run.Stop()
			s := run.Summary(start, time.Time{})
			extra := 100 * (requestsServed(b, c) - before - float64(calls+s.Calls)) / float64(calls+s.Calls)
			assert.Empty(b, s.Errors)
			assert.Empty(b, logs.All(), "ejections")
			assert.Less(b, extra, 2.0, "extra requests, in percent")
			report(b, map[string]float64{"extra-%": extra, "ejections": float64(logs.Len()), "slowest-ms": ms(s.Slowest)})
		})
	}
}

func requestsServed(tb testing.TB, c *etcdtest.Cluster) (sum float64) {
	for _, m := range c.Members() {
		sum += must(m.Metric(tb.Context(), "grpc_server_started_total"))
	}
	return sum
}

// saturateCPU spins two goroutines per core, which starves the client as well as etcd.
func saturateCPU(b *testing.B, _ *etcdtest.Cluster) {
	var spinners sync.WaitGroup
	ctx := b.Context()
	for range 2 * runtime.NumCPU() {
		spinners.Go(func() {
			for ctx.Err() == nil {
			}
		})
	}
	b.Cleanup(spinners.Wait)
}

func fillKeys(b *testing.B, c *etcdtest.Cluster) {
	for batch := range 1000 {
		var puts []clientv3.Op
		for i := range 100 {
			puts = append(puts, clientv3.OpPut(fmt.Sprintf("many/%d/%d", batch, i), "a value of modest size"))
		}
		must(c.Admin().Txn(b.Context()).Then(puts...).Commit())
	}
}
