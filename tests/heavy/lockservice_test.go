package heavy

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/tests/lockservice"
)

func TestLockserviceSpeaksAsTheStubsDo(t *testing.T) {
	t.Parallel()
	const lease = 1<<62 + 7
	header := &pb.ResponseHeader{ClusterId: 1, Revision: 2}
	exchanges := map[string]struct{ request, reply proto.Message }{
		v3lockpb.Lock_Lock_FullMethodName: {
			&v3lockpb.LockRequest{Name: []byte("lock"), Lease: lease}, &v3lockpb.LockResponse{Header: header, Key: []byte("lock/7")},
		},
		v3lockpb.Lock_Unlock_FullMethodName: {
			&v3lockpb.UnlockRequest{Key: []byte("lock/7")}, &v3lockpb.UnlockResponse{Header: header},
		},
		v3electionpb.Election_Campaign_FullMethodName: {
			&v3electionpb.CampaignRequest{Name: []byte("election"), Lease: lease}, &v3electionpb.CampaignResponse{Header: header},
		},
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(func(_ context.Context, req any, info *grpc.UnaryServerInfo, _ grpc.UnaryHandler) (any, error) {
		want := exchanges[info.FullMethod]
		assert.True(t, proto.Equal(want.request, req.(proto.Message)), "%s: got %v, want %v", info.FullMethod, req, want.request)
		return want.reply, nil
	}))
	v3lockpb.RegisterLockServer(server, v3lockpb.UnimplementedLockServer{})
	v3electionpb.RegisterElectionServer(server, v3electionpb.UnimplementedElectionServer{})
	conn, ctx := serve(t, server), bounded(t)

	key := must(lockservice.Lock(ctx, conn, "lock", lease))
	assert.Equal(t, "lock/7", key)
	require.NoError(t, lockservice.Unlock(ctx, conn, key))
	require.NoError(t, lockservice.Campaign(ctx, conn, "election", lease))
}
