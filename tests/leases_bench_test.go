package tests

import (
	"flag"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
)

var leaseCount = flag.Int("leases", 20000, "how many leases the benchmark keeps alive through the leader's death")

func BenchmarkManyLeasesOutliveTheLeader(b *testing.B) {
	const ttl, granters = 15, 50
	for name, dial := range map[string]func(clientv3.Config) (*clientv3.Client, error){
		"clientv3":  clientv3.New,
		"outrigger": func(cfg clientv3.Config) (*clientv3.Client, error) { return client.New(cfg) },
	} {
		b.Run(name, func(b *testing.B) {
			c := startCluster(b, etcdtest.Config{})
			cli := must(dial(clientv3.Config{Endpoints: c.Endpoints(), Logger: zap.NewNop()}))
			defer cli.Close()
			var closed atomic.Int64
			var granting sync.WaitGroup
			for range granters {
				granting.Go(func() {
					for range *leaseCount / granters {
						renewals := must(cli.KeepAlive(b.Context(), must(cli.Grant(b.Context(), ttl)).ID))
						go func() {
							for range renewals {
							}
							closed.Add(1)
						}()
					}
				})
			}
			granting.Wait()
			time.Sleep(ttl * time.Second / 3)
			before := closed.Load()
			require.NoError(b, must(c.Leader(b.Context())).Kill())
			time.Sleep(2 * ttl * time.Second)
			lost := closed.Load()
			if name == "outrigger" {
				assert.Zero(b, lost, "leases lost")
				assert.Len(b, must(cli.Leases(bounded(b))).Leases, *leaseCount)
			}
			report(b, map[string]float64{"lost-before": float64(before), "lost": float64(lost)})
		})
	}
}
