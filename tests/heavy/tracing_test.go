package heavy

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/tests/fake"
)

func TestEachAttemptIsTracedAndNoProbe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster, spans := fake.New(t, fake.Config{}), tracetest.NewSpanRecorder()
		cfg := cluster.ClientConfig()
		tracing := otelgrpc.WithTracerProvider(trace.NewTracerProvider(trace.WithSpanProcessor(spans)))
		cfg.DialOptions = append(cfg.DialOptions, grpc.WithStatsHandler(otelgrpc.NewClientHandler(tracing)))
		cli := must(client.New(cfg))
		defer cli.Close()
		time.Sleep(time.Second) // simulated, for the first probes
		var held atomic.Bool
		cluster.SetHook(func(ctx context.Context, c fake.Call) (any, error) {
			if c.Method == pb.KV_Put_FullMethodName {
				return nil, rpctypes.ErrGRPCTimeout
			}
			if c.Method == pb.KV_Range_FullMethodName && !held.Swap(true) {
				<-ctx.Done()
			}
			return c.Serve()
		})

		must(cli.Get(t.Context(), "key"))
		_, err := cli.Put(t.Context(), "key", "value")
		require.Error(t, err)
		time.Sleep(time.Second)

		var names []string
		for _, span := range spans.Ended() {
			names = append(names, span.Name())
		}
		assert.ElementsMatch(t, []string{"etcdserverpb.KV/Range", "etcdserverpb.KV/Range", "etcdserverpb.KV/Put"}, names)
	})
}
