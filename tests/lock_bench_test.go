package tests

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.uber.org/zap"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/lock"
	"github.com/outrigger/outrigger/tests/load"
)

// BenchmarkLocks compares holds per second with concurrency.Mutex, on one plain clientv3.
func BenchmarkLocks(b *testing.B) {
	c, ctx := startCluster(b, etcdtest.Config{}), b.Context()
	cli := must(clientv3.New(clientv3.Config{Endpoints: c.Endpoints(), Logger: zap.NewNop()}))
	defer cli.Close()
	for _, rivals := range []int{1, 4, 32} {
		b.Run(fmt.Sprint(rivals, "-rivals"), func(b *testing.B) {
			var sessions []*lock.Session
			var mutexes []*concurrency.Mutex
			for range rivals {
				sessions = append(sessions, must(lock.NewSession(cli, time.Minute)))
				mutexes = append(mutexes, concurrency.NewMutex(must(concurrency.NewSession(cli)), "theirs"))
			}
			ratio := load.ThroughputRatio(rivals,
				func(i int) { assert.NoError(b, must(sessions[i].Lock(ctx, "ours")).Release(ctx)) },
				func(i int) { assert.NoError(b, errors.Join(mutexes[i].Lock(ctx), mutexes[i].Unlock(ctx))) })
			assert.GreaterOrEqual(b, ratio, 1.0)
			report(b, map[string]float64{"ratio": ratio})
		})
	}
}
