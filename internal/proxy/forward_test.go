package proxy

import (
	"testing"

	"github.com/stretchr/testify/assert"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/rpc"
)

func TestOnlyCodesThatWouldRepeatAnUnknownWriteChange(t *testing.T) {
	put, grant, get := pb.KV_Put_FullMethodName, pb.Lease_LeaseGrant_FullMethodName, pb.KV_Range_FullMethodName
	requests := map[string]any{put: &pb.PutRequest{}, grant: &pb.LeaseGrantRequest{}, get: &pb.RangeRequest{}}
	for _, tc := range []struct {
		method string
		err    error
		want   codes.Code
	}{
		{put, rpctypes.ErrGRPCCanceled, codes.Unknown},
		{put, status.Error(codes.DeadlineExceeded, "outrigger: outcome unknown: context deadline exceeded"), codes.Unknown},
		{put, status.Error(codes.DeadlineExceeded, "outrigger: not applied: context deadline exceeded"), codes.DeadlineExceeded},
		{put, rpctypes.ErrGRPCTimeout, codes.Unavailable},
		{grant, rpctypes.ErrGRPCTimeout, codes.Unknown},
		{grant, rpctypes.ErrGRPCNoLeader, codes.Unavailable},
		{get, rpctypes.ErrGRPCCanceled, codes.Canceled},
	} {
		got := status.Convert((&route{Method: rpc.Method{Name: tc.method}}).unrepeatable(requests[tc.method], tc.err))
		assert.Equal(t, tc.want, got.Code(), "%s: %v", tc.method, tc.err)
		assert.Equal(t, status.Convert(tc.err).Message(), got.Message())
	}
}
