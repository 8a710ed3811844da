package client_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/tests/fake"
)

// watchers opens clients that each have one watch.
func (r *rig) watchers(n int, opts ...client.Option) (watches []<-chan *pb.WatchResponse) {
	for range n {
		r.open(opts...)
		watch, _ := r.watch(r.Context())
		watches = append(watches, watch)
	}
	time.Sleep(time.Second)
	return watches
}

func TestSharedHealthSparesMostProbes(t *testing.T) {
	probes := func(opts ...client.Option) (n int) {
		simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) {
			r.watchers(150, opts...)
			before := r.cluster.Calls(fake.Probe)
			time.Sleep(30 * time.Second)
			n = r.cluster.Calls(fake.Probe) - before
		})
		return n
	}
	alone, shared := probes(), probes(client.WithSharedHealth(new(health.Group)))
	assert.Positive(t, shared)
	assert.Less(t, shared, alone/5)
}

func TestSharedHealthStillMovesEveryWatch(t *testing.T) {
	for name, fault := range map[string]fake.Fault{"blackholed": fake.Blackholed, "isolated": fake.Isolated, "apply stalled": fake.ApplyStalled} {
		t.Run(name, func(t *testing.T) {
			simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) {
				watches := r.watchers(30, client.WithSharedHealth(new(health.Group)))
				require.Positive(t, r.follower.Watches())
				r.follower.SetFaults(fault)
				r.expectPut(watches...)
			})
		})
	}
}

func TestSharedHealthKeepsClustersApart(t *testing.T) {
	simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) {
		shared := client.WithSharedHealth(new(health.Group))
		// Another cluster under the same addresses, as behind another dialer.
		twin := &rig{T: r.T, cluster: fake.New(r, fake.Config{Register: fake.RegisterWatch})}
		twin.leader, twin.cfg = twin.cluster.Members[0], twin.cluster.ClientConfig()
		for _, m := range twin.cluster.Members {
			m.SetClusterID(fake.ClusterID + 1)
		}
		twin.watchers(30, shared)
		watches := r.watchers(3, shared)
		r.follower.SetFaults(fake.Isolated)
		r.other.SetFaults(fake.Isolated)
		r.expectPut(watches...)
	})
}
