package main

import (
	"context"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/outrigger/outrigger/tests/fake"
)

func TestDocsMatchTheTables(t *testing.T) {
	files, err := generate()
	require.NoError(t, err)
	for name, want := range files {
		got, err := os.ReadFile(filepath.Join("../../docs", name))
		require.NoError(t, err)
		assert.Equal(t, string(want), string(got), "run go generate ./tests/tables")
	}
}

func TestServiceConfigRetriesReadsAndNoWrite(t *testing.T) {
	config, err := os.ReadFile("../../docs/service-config.json")
	require.NoError(t, err)
	synctest.Test(t, func(t *testing.T) {
		cluster := fake.New(t, fake.Config{})
		// Every other call runs and then times out.
		var calls atomic.Int64
		cluster.SetHook(func(_ context.Context, c fake.Call) (any, error) {
			resp, err := c.Serve()
			if calls.Add(1)%2 == 1 {
				return nil, rpctypes.ErrGRPCTimeout
			}
			return resp, err
		})
		conn, err := grpc.NewClient("passthrough:///a:2379", grpc.WithDefaultServiceConfig(string(config)),
			grpc.WithContextDialer(cluster.Dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
		require.NoError(t, err)
		defer conn.Close()
		kv := pb.NewKVClient(conn)

		_, err = kv.Range(t.Context(), &pb.RangeRequest{Key: []byte("key")})
		require.NoError(t, err)
		require.EqualValues(t, 2, calls.Load())

		_, err = kv.Put(t.Context(), &pb.PutRequest{Key: []byte("key")})
		require.ErrorIs(t, err, rpctypes.ErrGRPCTimeout)
		assert.EqualValues(t, 1, cluster.Store.Version("key"))
	})
}
