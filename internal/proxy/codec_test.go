package proxy

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/encoding"
	"google.golang.org/protobuf/proto"
)

func TestCodecSendsLargeValuesUncopiedAndUnchanged(t *testing.T) {
	large := bytes.Repeat([]byte("large"), largeValue)
	want := &pb.RangeResponse{Header: &pb.ResponseHeader{Revision: 9}, More: true, Count: 7}
	for i, value := range [][]byte{nil, large, []byte("small"), large, large[:largeValue-1]} {
		want.Kvs = append(want.Kvs, &mvccpb.KeyValue{Key: []byte{byte(i)}, Value: value, CreateRevision: 1, ModRevision: 2, Version: 3, Lease: 4})
	}
	pieces, err := codec{encoding.GetCodecV2("proto")}.Marshal(want)
	require.NoError(t, err)
	got := &pb.RangeResponse{}
	require.NoError(t, proto.Unmarshal(pieces.Materialize(), got))
	assert.True(t, proto.Equal(want, got))
	assert.Same(t, &large[0], &pieces[1].ReadOnlyData()[0])

	assert.Equal(t, 4, want.ProtoReflect().Descriptor().Fields().Len(), "the codec must learn of a new field")
	assert.Equal(t, 6, want.Kvs[0].ProtoReflect().Descriptor().Fields().Len(), "so must the copies of package batch")
}
