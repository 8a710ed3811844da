package tests

import (
	"context"
	"flag"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/load"
	"github.com/outrigger/outrigger/tests/round"
)

var unprivileged = flag.Bool("unprivileged", false, "run the fault tests with auth on, as a user who may touch one prefix")

func TestCallsRideThroughEveryFault(t *testing.T) {
	t.Parallel()
	for _, fault := range etcdtest.Faults() {
		t.Run(fault.Name, func(t *testing.T) {
			t.Parallel()
			f := startFaultRun(t)
			r := f.play(t, fault.Inject, 250)
			// Under the other faults a leader goes on leading, be it only until it has handed over.
			_, ailment, _ := strings.Cut(fault.Name, "-")
			deposed := fault.Leader && slices.Contains([]string{"killed", "frozen", "isolated", "deaf", "mute"}, ailment)
			f.expectOnlyWritesInFlightToFail(t, r, deposed)
		})
	}
}

func TestExactlyOnceLosesNoCallWithTheLeader(t *testing.T) {
	t.Parallel()
	for _, fault := range etcdtest.Faults() {
		if slices.Contains([]string{"leader-killed", "leader-frozen", "leader-isolated", "leader-blackholed"}, fault.Name) {
			t.Run(fault.Name, func(t *testing.T) {
				t.Parallel()
				f := startFaultRun(t, client.WithExactlyOnceWrites("app/receipts"))
				f.play(t, fault.Inject, 200)
				assert.Empty(t, f.run.Summary(time.Time{}, time.Time{}).Errors)
			})
		}
	}
}

func TestFiveMembersLoseNoRead(t *testing.T) {
	t.Parallel()
	// Each fault gets the members with the leader first.
	for name, inject := range map[string]func(*etcdtest.Cluster, []*etcdtest.Member) error{
		"leader in the minority": func(c *etcdtest.Cluster, m []*etcdtest.Member) error { c.Partition(m[:2], m[2:]); return nil },
		"leader in the majority": func(c *etcdtest.Cluster, m []*etcdtest.Member) error { c.Partition(m[:3], m[3:]); return nil },
		"bridge":                 func(c *etcdtest.Cluster, m []*etcdtest.Member) error { c.Partition(m[:2], m[3:]); return nil },
		"two followers":          func(_ *etcdtest.Cluster, m []*etcdtest.Member) error { m[1].Blackhole(); return m[2].Freeze() },
		"leader and follower":    func(_ *etcdtest.Cluster, m []*etcdtest.Member) error { m[1].Isolate(); return m[0].Freeze() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			reserve(t, heavy)
			c := startCluster(t, etcdtest.Config{Size: 5})
			startLoad(t, c, configFor(c)).play(t, func(ctx context.Context, c *etcdtest.Cluster) (*etcdtest.Member, error) {
				members := c.Members()
				i := slices.Index(members, must(c.Leader(ctx)))
				members[0], members[i] = members[i], members[0]
				return members[0], inject(c, members)
			}, 300)
		})
	}
}

// A faultRun is a steady load on one client, with a record of what that client believed.
type faultRun struct {
	cluster *etcdtest.Cluster
	run     *load.Run

	mu    sync.Mutex // guards views
	views []view
}

// A view is a snapshot of the client's, and a time by which it was published.
type view struct {
	health.Snapshot
	at time.Time
}

// startFaultRun adds a watch on each member, so that one is on the victim.
func startFaultRun(t *testing.T, opts ...client.Option) *faultRun {
	t.Helper()
	reserve(t, busy)
	var c *etcdtest.Cluster
	var cfg clientv3.Config
	if *unprivileged {
		c, cfg = startWithAuth(t, etcdtest.Config{})
	} else {
		c = startCluster(t, etcdtest.Config{})
		cfg = configFor(c)
	}
	f := startLoad(t, c, cfg, opts...)
	require.NoError(t, f.run.WatchEveryMember(bounded(t), len(c.Members()), func() (*clientv3.Client, error) { return connect(t, cfg), nil }))
	return f
}

// startLoad makes 100 calls a second, or as many as the machine can. Their deadline is
// beyond the test's patience, so that none fails for being slow.
func startLoad(t *testing.T, c *etcdtest.Cluster, cfg clientv3.Config, opts ...client.Option) *faultRun {
	t.Helper()
	f := &faultRun{cluster: c}
	cli := connect(t, cfg, append(opts, client.WithHooks(client.Hooks{StateChanged: func(s health.Snapshot) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.views = append(f.views, view{s, time.Now()})
	}}))...)
	f.run = must(load.Start(bounded(t), cli, load.Config{Prefix: "app/load/", Gets: 40, Puts: 30, Swaps: 30, Deadline: 4 * patience, MaxPending: 100}))
	t.Cleanup(f.run.Close)
	return f
}

// play holds a fault until the given number of calls, and all before them, have ended and
// had their events. So a call or a watch that waits for the victim fails the test. Then the
// client must take the victim back, no read may have failed, and the store must bear out every write.
func (f *faultRun) play(t *testing.T, inject round.Fault, calls int) round.Record {
	t.Helper()
	r, err := round.Script{
		Before: func(context.Context, round.Record) error { return f.run.AwaitCalls(bounded(t), 30) },
		Inject: inject,
		During: func(context.Context, round.Record) error { return f.run.AwaitCalls(bounded(t), calls) },
		After: func(_ context.Context, r round.Record) error {
			return load.AwaitState(bounded(t), f.run.Client(), r.Victim, health.Healthy)
		},
	}.Play(t.Context(), f.cluster)
	require.NoError(t, err, "%v", f.run.Summary(time.Time{}, time.Time{}))
	require.NoError(t, f.run.Verify(bounded(t), f.cluster.Admin(), load.NotApplied))
	assert.Empty(t, f.run.Summary(time.Time{}, time.Time{}).Get.Errors, "failed reads")
	return r
}

// expectOnlyWritesInFlightToFail requires that each failed write is reported as unknown, and
// began before the client last stopped trusting a member that could lose it. While the
// client knows its leader and that stays, no write may fail at all.
func (f *faultRun) expectOnlyWritesInFlightToFail(t *testing.T, r round.Record, deposed bool) {
	t.Helper()
	for _, err := range f.run.Summary(time.Time{}, time.Time{}).Errors {
		assert.Equal(t, retry.Unknown, retry.OutcomeOf(err), "%v", err)
	}
	require.NoError(t, f.cluster.WaitHealthy(t.Context()))
	lastTerm := must(f.cluster.Admin().Get(bounded(t), "app/load/")).Header.RaftTerm
	cutoff := f.endOfMisplacedTrust(r, deposed, lastTerm)
	late := f.run.Summary(cutoff, time.Time{})
	assert.Zero(t, late.Failed, "calls that began after %s:\n%v", cutoff.Format("05.000"), late)
}

// endOfMisplacedTrust returns until when the client, as it could not know better, let writes go
// to the victim or to a leader whose term then ended. It is zero if the client never did.
func (f *faultRun) endOfMisplacedTrust(r round.Record, deposed bool, lastTerm uint64) (end time.Time) {
	f.mu.Lock()
	views := append(slices.Clip(f.views), view{at: time.Now()})
	f.mu.Unlock()
	var previousTerm, termOfFault uint64
	for i, v := range views[:len(views)-1] {
		if v.at.Before(r.Injected) {
			termOfFault = v.Term
		}
		victim, until := load.ViewOf(v.Snapshot, r.Victim), views[i+1].at
		duringFault := until.After(r.Injected) && v.at.Before(r.Healing)
		// A follower gets the writes by right only where etcd hides its leader.
		onVictim := v.Writer == victim.Endpoint && (v.Leader == victim.ID || v.Leader == 0)
		// The hook may skip the snapshot in which a short term had a writer.
		writing := v.Writer != "" || v.Term != previousTerm
		knewBetter := deposed && v.Term == termOfFault && victim.State != health.Healthy
		inLostTerm := writing && v.Term < lastTerm && !knewBetter
		if onVictim && duringFault || inLostTerm {
			end = until
		}
		previousTerm = v.Term
	}
	return end
}
