package client_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/tests/fake"
)

func TestBatchedWritesKeepTheirOwnIdentity(t *testing.T) {
	simulate(t, func(r *rig) {
		r.cfg.DialOptions = append(r.cfg.DialOptions, grpc.WithPerRPCCredentials(contextUser{}))
		r.connect(client.WithWriteBatching())
		r.cluster.SetHook(func(ctx context.Context, c fake.Call) (any, error) {
			if metadata.ValueFromIncomingContext(ctx, "user")[0] == "guest" {
				return nil, rpctypes.ErrGRPCPermissionDenied
			}
			return holdFor(oneTrip)(ctx, c)
		})
		for range 2 {
			errs, _ := r.putAll(func(i int) context.Context {
				if i == 7 {
					return context.WithValue(r.inAMinute(i), userKey{}, "guest")
				}
				return r.inAMinute(i)
			})
			for i, err := range errs {
				assert.Equal(r, i == 7, err != nil, "key %d: %v", i, err)
			}
			assert.Zero(r, r.cluster.Store.Version("7"))
		}
		assert.Positive(r, r.cluster.Calls(batch))
	})
}

// tenantOption is a call option that only an interceptor understands.
type tenantOption struct {
	grpc.EmptyCallOption
	name string
}

func TestACallWithAnOptionOfItsOwnGoesAlone(t *testing.T) {
	simulate(t, func(r *rig) {
		r.batching()
		r.cluster.SetHook(holdFor(oneTrip))
		kv := pb.NewKVClient(r.cli.ActiveConnection())
		r.together(crowd, func(i int) error {
			_, err := kv.Range(r.Context(), &pb.RangeRequest{Key: []byte("1")}, tenantOption{name: fmt.Sprint(i)})
			assert.NoError(r, err)
			return err
		})
		assert.Equal(r, crowd, r.cluster.Calls(get, batch))
	})
}
