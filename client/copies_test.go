package client_test

import (
	"slices"
	"testing"
	"time"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/fake"
)

func TestEachHookAndRecordHasASnapshotOfItsOwn(t *testing.T) {
	simulate(t, func(r *rig) {
		seen := make(chan health.Snapshot, 100)
		r.connect(client.WithHooks(client.Hooks{StateChanged: func(s health.Snapshot) { seen <- s }}))
		record := func() []health.Member {
			ctx, recorder := retry.WithRecorder(r.Context())
			_, err := r.cli.Get(ctx, "k")
			r.must(err)
			return recorder.Last().Cluster.Members
		}
		for len(seen) > 0 {
			clear((<-seen).Members)
		}
		r.expect(record()[0].State == health.Healthy, "a hook changed what the client knows")
		clear(record())
		r.expect(record()[0].State == health.Healthy, "a record's reader changed what the client knows")
	})
}

// vandal takes the last candidate by way of sorting, and spoils the rest.
type vandal struct{}

func (vandal) Pick(_ balancer.Call, candidates []balancer.Candidate) int {
	slices.Reverse(candidates)
	clear(candidates[1:])
	return 0
}

func TestAPolicyMayChangeItsCandidates(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect(client.WithPolicy(vandal{}))
		r.read(time.Second)
		r.expect(r.other.Calls(get) == 50, "the member picked got %d of 50 reads", r.other.Calls(get))
	})
}

func TestANewClientDoesNotTakeAWipedMemberThatAnswersFirst(t *testing.T) {
	simulate(t, func(r *rig) {
		r.other.Wipe()
		r.leader.SetDelay(time.Second)
		r.follower.SetDelay(time.Second)
		r.open()
		_, err := r.cli.Put(r.within(time.Minute), "k", "v")
		r.must(err)
		r.expect(r.other.Calls(put) == 0 && client.Health(r.cli).ClusterID == fake.ClusterID, "%v", client.Health(r.cli))
	})
}
