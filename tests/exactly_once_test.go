package tests

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/internal/cluster"
)

func TestExactlyOnceLosesNoCallWithTheLeader(t *testing.T) {
	t.Parallel()
	for _, fault := range cluster.Faults() {
		if slices.Contains([]string{"leader-killed", "leader-frozen", "leader-isolated", "leader-blackholed"}, fault.Name) {
			t.Run(fault.Name, func(t *testing.T) {
				t.Parallel()
				r := underFault(t, fault, 400, client.WithExactlyOnceWrites("app/receipts"))
				r.skipIfClusterStalled(t)
				assert.Empty(t, r.Errors)
			})
		}
	}
}

// BenchmarkExactlyOnceFaults fails if any call fails under any fault.
func BenchmarkExactlyOnceFaults(b *testing.B) {
	for _, fault := range cluster.Faults() {
		b.Run(fault.Name, func(b *testing.B) {
			r := underFault(b, fault, *faultSeconds*200, client.WithExactlyOnceWrites("app/receipts"))
			assert.Empty(b, r.Errors)
			report(b, map[string]float64{"failed": float64(r.Failed), "slowest-ms": ms(r.Slowest), "gap-ms": ms(r.gap)})
		})
	}
}

// BenchmarkExactlyOnceCost fails if receipts take more than 30% of the write throughput.
func BenchmarkExactlyOnceCost(b *testing.B) {
	c := startCluster(b, cluster.Config{})
	plain, once := connect(b, configFor(c)), connect(b, configFor(c), client.WithExactlyOnceWrites("receipts"))
	value := strings.Repeat("x", 256)
	put := func(cli *clientv3.Client) func(int) {
		return func(caller int) { must(cli.Put(b.Context(), fmt.Sprint("key/", caller), value)) }
	}
	for _, callers := range []int{1, 16, 64} {
		b.Run(fmt.Sprint(callers, "-callers"), func(b *testing.B) {
			ratio := throughputRatio(callers, put(once), put(plain))
			assert.GreaterOrEqual(b, ratio, 0.7)
			report(b, map[string]float64{"ratio": ratio})
		})
	}
}

// throughputRatio is the median, over interleaved rounds, of one's calls to the other's.
func throughputRatio(callers int, one, other func(caller int)) float64 {
	count := func(call func(int)) float64 {
		var calls atomic.Int64
		var running sync.WaitGroup
		start := time.Now()
		for caller := range callers {
			running.Go(func() {
				for ; time.Since(start) < time.Duration(30+5*callers)*time.Millisecond; calls.Add(1) {
					call(caller)
				}
			})
		}
		running.Wait()
		return float64(calls.Load()) / time.Since(start).Seconds()
	}
	var ratios []float64
	for range 41 {
		ratios = append(ratios, count(one)/count(other))
	}
	slices.Sort(ratios)
	return ratios[len(ratios)/2]
}
