package metrics_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/metrics"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/fake"
)

// troubled holds the first Get for ever, and times every Put out.
func troubled() fake.Hook {
	first := make(chan struct{}, 1)
	first <- struct{}{}
	return func(ctx context.Context, c fake.Call) (any, error) {
		switch c.Method {
		case pb.KV_Put_FullMethodName:
			return nil, rpctypes.ErrGRPCTimeout
		case pb.KV_Range_FullMethodName:
			select {
			case <-first:
				<-ctx.Done()
			default:
			}
		}
		return c.Serve()
	}
}

func TestCallsAndAttemptsAreCountedApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster, collector := fake.New(t, fake.Config{}), metrics.NewCollector()
		cli, err := client.New(cluster.ClientConfig(), collector.Option())
		require.NoError(t, err)
		defer cli.Close()
		time.Sleep(time.Second)
		cluster.SetHook(troubled())

		_, err = cli.Get(t.Context(), "key")
		require.NoError(t, err)
		_, err = cli.Put(t.Context(), "key", "value")
		require.Error(t, err)
		time.Sleep(time.Second)

		require.NoError(t, testutil.CollectAndCompare(collector, strings.NewReader(`
# HELP outrigger_calls_total Unary calls, however many attempts each took.
# TYPE outrigger_calls_total counter
outrigger_calls_total{code="OK",method="KV/Range"} 1
outrigger_calls_total{code="Unavailable",method="KV/Put"} 1
# HELP outrigger_attempts_total Tries on a member, hedges included.
# TYPE outrigger_attempts_total counter
outrigger_attempts_total{code="Canceled",method="KV/Range"} 1
outrigger_attempts_total{code="OK",method="KV/Range"} 1
outrigger_attempts_total{code="Unavailable",method="KV/Put"} 1
# HELP outrigger_hedges_total Reads sent to a second member.
# TYPE outrigger_hedges_total counter
outrigger_hedges_total{method="KV/Range"} 1
# HELP outrigger_unknown_outcomes_total Writes that may or may not have been applied.
# TYPE outrigger_unknown_outcomes_total counter
outrigger_unknown_outcomes_total{method="KV/Put"} 1
# HELP outrigger_member_is_leader 1 for the leader's endpoint.
# TYPE outrigger_member_is_leader gauge
outrigger_member_is_leader{endpoint="a:2379"} 1
`), "outrigger_calls_total", "outrigger_attempts_total", "outrigger_hedges_total", "outrigger_unknown_outcomes_total", "outrigger_member_is_leader"))
	})
}

func TestStuckHookBlocksNoCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster, release := fake.New(t, fake.Config{}), make(chan struct{})
		kinds, dropped := map[retry.EventKind]int{}, 0
		cli, err := client.New(cluster.ClientConfig(), client.WithHooks(client.Hooks{
			Event:         func(e retry.Event) { <-release; kinds[e.Kind]++ },
			EventsDropped: func(count int) { dropped += count },
		}))
		require.NoError(t, err)
		defer cli.Close()
		time.Sleep(time.Second)
		const calls = 9000
		for range calls {
			_, err := cli.Put(t.Context(), "key", "value")
			require.NoError(t, err)
		}
		close(release)
		time.Sleep(time.Second)
		synctest.Wait() // orders the hook's counting before the reads below
		assert.Positive(t, dropped)
		assert.Equal(t, 2*calls, kinds[retry.CallEnded]+kinds[retry.AttemptEnded]+dropped)
	})
}

func TestEventsOfMaintenanceCallsWaitTheirTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster, release := fake.New(t, fake.Config{}), make(chan struct{})
		var entered atomic.Int32
		cli, err := client.New(cluster.ClientConfig(), client.WithHooks(client.Hooks{Event: func(retry.Event) { entered.Add(1); <-release }}))
		require.NoError(t, err)
		defer cli.Close()
		_, err = cli.Get(t.Context(), "key")
		require.NoError(t, err)
		_, err = cli.Status(t.Context(), cluster.Members[0].Endpoint) // on a connection of its own
		require.NoError(t, err)
		time.Sleep(time.Second)
		assert.EqualValues(t, 1, entered.Load(), "hooks running at once")
		close(release)
		synctest.Wait()
		assert.EqualValues(t, 4, entered.Load(), "two calls and their attempts")
	})
}
