package client_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/tests/fake"
)

// watchOnAFollower returns a watch of "k" by a client that does nothing else, its member, and another client.
func (r *rig) watchOnAFollower() (<-chan *pb.WatchResponse, *fake.Member, *clientv3.Client) {
	r.connect()
	writer := r.cli
	for {
		r.connect()
		ctx, cancel := context.WithCancel(r.Context())
		r.Cleanup(cancel)
		if watch, member := r.watch(ctx); member != r.leader {
			return watch, member, writer
		}
		cancel()
	}
}

// lagOf writes "k", and returns how long its event takes.
func (r *rig) lagOf(watch <-chan *pb.WatchResponse, writer clientv3.KV) time.Duration {
	resp, err := writer.Put(r.within(time.Second), "k", "v")
	r.must(err)
	start := time.Now()
	require.Equal(r, resp.Header.Revision, (<-watch).Events[0].Kv.ModRevision)
	return time.Since(start)
}

func underFollowerFaults(t *testing.T, test func(r *rig, fault fake.Fault)) {
	for name, fault := range map[string]fake.Fault{"blackholed": fake.Blackholed, "isolated": fake.Isolated, "apply stalled": fake.ApplyStalled, "storage stalled": fake.StorageStalled} {
		t.Run(name, func(t *testing.T) {
			simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) { test(r, fault) })
		})
	}
}

func TestABusyWatchNeedsNoProbesAndMovesAtOnce(t *testing.T) {
	underFollowerFaults(t, func(r *rig, fault fake.Fault) {
		watch, member, writer := r.watchOnAFollower()
		var before int
		for i := range 500 {
			if i == 50 { // the clients have settled
				before = r.cluster.Calls(fake.Probe)
			}
			r.lagOf(watch, writer)
			time.Sleep(20 * time.Millisecond)
		}
		assert.Equal(r, before, r.cluster.Calls(fake.Probe))
		member.SetFaults(fault)
		assert.Less(r, r.lagOf(watch, writer), 30*time.Millisecond)
	})
}

func TestAWatchOfBurstsStaysAndCostsFewProbes(t *testing.T) {
	simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) {
		watch, _, writer := r.watchOnAFollower()
		probes, streams := r.cluster.Calls(fake.Probe), r.cluster.Calls(pb.Watch_Watch_FullMethodName)
		for range 200 {
			for range 30 {
				r.lagOf(watch, writer)
			}
			time.Sleep(100 * time.Millisecond)
		}
		assert.Less(r, r.cluster.Calls(fake.Probe)-probes, 55, "in 20 s")
		assert.Equal(r, streams, r.cluster.Calls(pb.Watch_Watch_FullMethodName))
	})
}

func TestAQuietWatchCostsLittleAndStillMoves(t *testing.T) {
	underFollowerFaults(t, func(r *rig, fault fake.Fault) {
		watch, member, writer := r.watchOnAFollower()
		r.lagOf(watch, writer)
		time.Sleep(10 * time.Second)
		before := r.cluster.Calls(fake.Probe)
		time.Sleep(time.Minute)
		assert.LessOrEqual(r, r.cluster.Calls(fake.Probe)-before, 30)
		for before = r.cluster.Calls(fake.Probe); r.cluster.Calls(fake.Probe) == before; {
			time.Sleep(time.Millisecond) // the worst moment is just after a probe
		}
		member.SetFaults(fault)
		assert.Less(r, r.lagOf(watch, writer), 2400*time.Millisecond)
	})
}

func TestAQuietWatchMovesSoonOnceItsClientSeesALaterRevision(t *testing.T) {
	underFollowerFaults(t, func(r *rig, fault fake.Fault) {
		watch, member, _ := r.watchOnAFollower()
		time.Sleep(time.Minute)
		for before := r.cluster.Calls(fake.Probe); r.cluster.Calls(fake.Probe) == before; {
			time.Sleep(time.Millisecond)
		}
		member.SetFaults(fault)
		time.Sleep(500 * time.Millisecond)
		assert.Less(r, r.lagOf(watch, r.cli), 300*time.Millisecond)
	})
}
