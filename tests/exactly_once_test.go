package tests

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
)

func TestExactlyOnceLosesNoCallWithTheLeader(t *testing.T) {
	t.Parallel()
	for _, fault := range etcdtest.Faults() {
		if slices.Contains([]string{"leader-killed", "leader-frozen", "leader-isolated", "leader-blackholed"}, fault.Name) {
			t.Run(fault.Name, func(t *testing.T) {
				t.Parallel()
				r := underFault(t, fault, 400, client.WithExactlyOnceWrites("app/receipts"))
				assert.Empty(t, r.servable.Errors)
			})
		}
	}
}

// BenchmarkExactlyOnceFaults fails if any call fails under any fault.
func BenchmarkExactlyOnceFaults(b *testing.B) {
	for _, fault := range etcdtest.Faults() {
		b.Run(fault.Name, func(b *testing.B) {
			r := underFault(b, fault, *faultSeconds*200, client.WithExactlyOnceWrites("app/receipts"))
			assert.Empty(b, r.Errors)
			report(b, map[string]float64{"failed": float64(r.Failed), "slowest-ms": ms(r.Slowest), "gap-ms": ms(r.gap)})
		})
	}
}

// BenchmarkExactlyOnceCost fails if receipts take more than 30% of the write throughput.
func BenchmarkExactlyOnceCost(b *testing.B) {
	c := startCluster(b, etcdtest.Config{})
	plain, once := connect(b, configFor(c)), connect(b, configFor(c), client.WithExactlyOnceWrites("receipts"))
	value := strings.Repeat("x", 256)
	put := func(cli *clientv3.Client) func(int) {
		return func(caller int) { must(cli.Put(b.Context(), fmt.Sprint("key/", caller), value)) }
	}
	for _, callers := range []int{1, 16, 64} {
		b.Run(fmt.Sprint(callers, "-callers"), func(b *testing.B) {
			ratio := load.ThroughputRatio(callers, put(once), put(plain))
			assert.GreaterOrEqual(b, ratio, 0.7)
			report(b, map[string]float64{"ratio": ratio})
		})
	}
}
