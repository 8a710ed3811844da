package load

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

func TestWatchVerdicts(t *testing.T) {
	applied := map[write][]int64{{"a", "0"}: {1}, {"a", "2"}: {2}, {"a", "3"}: {3}, {"a", "5"}: {5}}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for _, tc := range []struct {
		revisions []int64
		want      error
	}{
		{[]int64{2, 3, 5}, nil},
		{[]int64{2, 3, 5, 6}, nil},
		{[]int64{2, 5}, ErrEventLost},
		{[]int64{2, 3}, ErrEventLost},
		{[]int64{2, 3, 5, 5}, ErrEventRepeated},
		{[]int64{3, 2, 5}, ErrEventRepeated},
	} {
		w := &watch{since: 1}
		for _, revision := range tc.revisions {
			w.events = append(w.events, event{write: write{"a", strconv.FormatInt(revision, 10)}, revision: revision})
		}
		if err := w.verify(ended, applied); !errors.Is(err, tc.want) {
			t.Errorf("%v: got %v, want %v", tc.revisions, err, tc.want)
		}
	}
}

func TestEventsThatShareARevisionAreJudgedByKey(t *testing.T) {
	at := func(revision int64, key string) event { return event{key: key, revision: revision} }
	a, b, later := at(2, "a"), at(2, "b"), at(3, "a")
	for _, tc := range []struct {
		events []event
		want   error
	}{
		{[]event{b, a, later}, nil},
		{[]event{a, later}, ErrEventLost},
		{[]event{a, b, a, later}, ErrEventRepeated},
		{[]event{a, later, b}, ErrEventRepeated},
	} {
		if err := compareEvents(tc.events, []event{a, b, later}); !errors.Is(err, tc.want) {
			t.Errorf("%v: got %v, want %v", tc.events, err, tc.want)
		}
	}
}

// Such a watch also gets the transactions that set the run up, with many events each.
func TestWatchMayBeginOnAMemberThatLags(t *testing.T) {
	t.Parallel()
	c, ctx := startCluster(t, 3), t.Context()
	leader, err := c.Leader(ctx)
	must(t, err)
	laggard, err := c.Follower(ctx)
	must(t, err)
	laggard.Isolate()
	cli := connect(t, clientv3.Config{Endpoints: []string{leader.Endpoint()}})
	cli.Watcher = clientv3.NewWatcher(connect(t, clientv3.Config{Endpoints: []string{laggard.Endpoint()}}))
	run, err := Start(ctx, cli, Config{})
	must(t, err)
	defer run.Close()
	must(t, c.Heal(ctx))
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	must(t, run.Verify(ctx, c.Admin(), nil))
}

func TestWatchLagCountsEventsStillToCome(t *testing.T) {
	w := &watch{events: []event{{revision: 1, arrived: time.Unix(4, 0)}}}
	calls := []Call{{Start: time.Unix(1, 0), Duration: time.Second, revision: 1}, {Start: time.Unix(3, 0), revision: 2}}
	now := time.Unix(10, 0)
	if late, missing := w.lag(calls[:1], now), w.lag(calls, now); late != 2*time.Second || missing != 7*time.Second {
		t.Errorf("got %v and %v, want 2s and 7s", late, missing)
	}
}

func TestLostLeasesAreCounted(t *testing.T) {
	t.Parallel()
	c, ctx, open := startCluster(t, 1), t.Context(), time.Time{}
	run := startRun(t, clientv3.Config{Endpoints: c.Endpoints()})
	keys, err := c.Admin().Get(ctx, run.leasePrefix(), clientv3.WithPrefix())
	must(t, err)
	_, err = c.Admin().Revoke(ctx, clientv3.LeaseID(keys.Kvs[0].Lease))
	must(t, err)
	eventually(t, func() bool { return run.LeasesLost(open, open) > 0 })
	_, err = c.Admin().Delete(ctx, string(keys.Kvs[1].Key))
	must(t, err)
	must(t, run.Verify(ctx, c.Admin(), nil))
	if lost := run.LeasesLost(open, open); lost != 2 {
		t.Errorf("%d leases lost, want the revoked one and the one without its key", lost)
	}
}
