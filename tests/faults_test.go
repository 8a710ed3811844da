package tests

import (
	"flag"
	"slices"
	"strings"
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
)

var unprivileged = flag.Bool("unprivileged", false, "run the fault tests with auth on, as a user who may touch one prefix")

// faultRun is what a client went through during one fault.
type faultRun struct {
	load.Summary
	// servable leaves out the calls that no client could have had served in time.
	servable load.Summary
	// gap is the cluster's own longest gap in service.
	gap time.Duration
	// comeback is the time from the member's recovery to the client's noticing.
	comeback time.Duration
	// elected is whether the term moved.
	elected bool
	// watchLag is the worst of three watches, one of which began on each member.
	watchLag   time.Duration
	leasesLost int
}

// awaitCalls waits until a further n calls have ended.
func awaitCalls(tb testing.TB, run *load.Run, n int) {
	tb.Helper()
	from := time.Now()
	for deadline := from.Add(patience + time.Duration(n)*10*time.Millisecond); ; time.Sleep(100 * time.Millisecond) {
		if s := run.Summary(from, time.Time{}); s.Calls-s.Pending >= n {
			return
		}
		require.True(tb, time.Now().Before(deadline), "calls do not end")
	}
}

// underFault runs the standard load through a fault that lasts for the given number
// of calls, heals it, and checks the writes and the watches' events against
// the keys' versions.
func underFault(tb testing.TB, fault etcdtest.Fault, calls int, opts ...client.Option) faultRun {
	tb.Helper()
	ctx := tb.Context()
	c := startCluster(tb, etcdtest.Config{})
	cfg := configFor(c)
	if *unprivileged {
		cfg.Username, cfg.Password = "app", "secret"
		require.NoError(tb, c.AddUser(ctx, cfg.Username, cfg.Password, "app/"))
		require.NoError(tb, c.EnableAuth(ctx))
	}
	gauge := must(load.StartGauge(c))
	defer gauge.Close()
	cli := connect(tb, cfg, opts...)
	run := must(load.Start(ctx, cli, load.Config{Prefix: "app/load/"}))
	defer run.Close()
	require.NoError(tb, run.WatchEveryMember(bounded(tb), len(c.Members()), func() (*clientv3.Client, error) {
		return connect(tb, cfg), nil
	}))
	awaitCalls(tb, run, 100)

	term := client.Health(cli).Term
	start := time.Now()
	victim := must(fault.Inject(ctx, c))
	awaitCalls(tb, run, calls)
	require.NoError(tb, c.Heal(ctx))
	healed := time.Now()
	awaitState(tb, cli, victim, health.Healthy)
	r := faultRun{comeback: time.Since(healed), elected: client.Health(cli).Term != term}

	require.NoError(tb, run.Verify(bounded(tb), c.Admin(), notApplied))
	r.Summary = run.Summary(time.Time{}, time.Time{})
	r.watchLag, r.leasesLost = run.WatchLag(time.Time{}, time.Time{}), run.LeasesLost(time.Time{}, time.Time{})
	r.gap = gauge.Gap(start, time.Time{})
	r.servable = load.Summarize(slices.DeleteFunc(run.Calls(time.Time{}, time.Time{}), func(call load.Call) bool {
		return spentInGap(call, gauge)
	}))
	return r
}

// spentInGap reports whether the cluster served nobody for nearly all of a call's 5 s. Without
// pre-vote, as on 3.4, a member that was cut off can spoil that many elections in a row.
func spentInGap(call load.Call, gauge *load.Gauge) bool {
	const deadline, slack = 5 * time.Second, 500 * time.Millisecond
	return call.Duration > deadline-slack && gauge.Gap(call.Start, call.Start.Add(slack)) > deadline-slack
}

// expectRideThrough judges the calls in s, which are those of r or a part of them.
func (r faultRun) expectRideThrough(tb testing.TB, fault etcdtest.Fault, s load.Summary) {
	tb.Helper()
	expectOnlyUnknownWrites(tb, s)
	if !fault.Leader && !r.elected {
		assert.Empty(tb, r.Errors, "failed calls")
	}
}

func expectOnlyUnknownWrites(tb testing.TB, s load.Summary) {
	tb.Helper()
	assert.Empty(tb, s.Get.Errors, "failed reads")
	for _, err := range s.Errors {
		assert.Equal(tb, retry.Unknown, retry.OutcomeOf(err), "%v", err)
	}
}

// A client that kept writing into a fault would lose a hundred writes a second.
const tooManyFailed = 25

func TestCallsRideThroughEveryFault(t *testing.T) {
	t.Parallel()
	for _, fault := range etcdtest.Faults() {
		t.Run(fault.Name, func(t *testing.T) {
			t.Parallel()
			r := underFault(t, fault, 500)
			r.expectRideThrough(t, fault, r.servable)
			assert.Less(t, r.servable.Failed, tooManyFailed, "gap %v\n%v", r.gap, r.servable)
		})
	}
}

// BenchmarkFaults holds each fault for 15 s and fails if a target is missed.
func BenchmarkFaults(b *testing.B) {
	for _, fault := range etcdtest.Faults() {
		b.Run(fault.Name, func(b *testing.B) {
			r := underFault(b, fault, *faultSeconds*200)
			r.expectRideThrough(b, fault, r.Summary)

			limit := 150 * time.Millisecond
			switch {
			case fault.Leader:
				limit += r.gap
			case strings.HasSuffix(fault.Name, "stuttering"):
				limit = 200 * time.Millisecond
			}
			assert.LessOrEqual(b, r.Get.Slowest, limit, "slowest Get")
			assert.LessOrEqual(b, max(r.Put.Failed, r.Swap.Failed), 3, "failed writes of one kind")
			assert.LessOrEqual(b, r.comeback, 2*time.Second, "comeback")
			assert.LessOrEqual(b, r.watchLag, time.Second, "watch lag")
			assert.Zero(b, r.leasesLost, "leases lost")
			report(b, map[string]float64{
				"failed": float64(r.Failed), "slowest-get-ms": ms(r.Get.Slowest), "gap-ms": ms(r.gap), "comeback-ms": ms(r.comeback),
				"watch-lag-ms": ms(r.watchLag), "leases-lost": float64(r.leasesLost),
			})
		})
	}
}

func ms(d time.Duration) float64 { return float64(d.Milliseconds()) }

func report(b *testing.B, figures map[string]float64) {
	b.ReportMetric(0, "ns/op")
	for unit, n := range figures {
		b.ReportMetric(n, unit)
	}
	if b.Failed() {
		b.Log(figures)
	}
}

// BenchmarkOutage fails if the client takes 2 s longer than the cluster to come back.
func BenchmarkOutage(b *testing.B) {
	c := startCluster(b, etcdtest.Config{})
	cli := connect(b, configFor(c))
	for _, m := range c.Members() {
		require.NoError(b, m.Kill())
	}
	time.Sleep(time.Duration(*faultSeconds) * 2 * time.Second)
	require.NoError(b, c.Heal(b.Context()))
	healed := time.Now()
	must(cli.Put(bounded(b), "key", "back"))
	assert.Less(b, time.Since(healed), 2*time.Second)
	report(b, map[string]float64{"comeback-ms": ms(time.Since(healed))})
}
