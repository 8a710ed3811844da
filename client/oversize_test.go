package client_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/tests/fake"
)

const receiveLimit = 1000

// scriptedWatch answers one create, and then sends an event of each size that its script gives
// for the stream. It fails a stream for which that gives none.
type scriptedWatch struct {
	pb.UnimplementedWatchServer
	member  *fake.Member
	streams *atomic.Int64
	script  func(stream int64) (sizes []int)
}

func (s scriptedWatch) Watch(stream pb.Watch_WatchServer) error {
	req, err := stream.Recv()
	if err != nil {
		return err
	}
	n, id := s.streams.Add(1), req.GetCreateRequest().GetWatchId()
	sizes := s.script(n)
	if len(sizes) == 0 {
		return rpctypes.ErrGRPCStopped
	}
	_ = stream.Send(&pb.WatchResponse{Header: s.member.Header(1), WatchId: id, Created: true})
	for _, size := range sizes {
		kv := &mvccpb.KeyValue{Key: []byte("k"), ModRevision: 1 + n, Value: make([]byte, size)}
		_ = stream.Send(&pb.WatchResponse{Header: s.member.Header(1), WatchId: id, Events: []*mvccpb.Event{{Kv: kv}}})
	}
	<-stream.Context().Done()
	return nil
}

// watchScript watches for a minute, and returns the number of streams and the error that ends the watch.
func watchScript(t *testing.T, script func(stream int64) []int) (streams int64, err error) {
	var count atomic.Int64
	register := func(m *fake.Member, server *grpc.Server) {
		pb.RegisterWatchServer(server, scriptedWatch{member: m, streams: &count, script: script})
	}
	simulateWith(t, fake.Config{Register: register}, func(r *rig) {
		r.connect()
		r.cluster.SetHook(on(get, failWith(rpctypes.ErrGRPCCompacted))) // the events are not in the store
		var stream pb.Watch_WatchClient
		stream, err = pb.NewWatchClient(r.cli.ActiveConnection()).Watch(r.within(time.Minute), grpc.MaxCallRecvMsgSize(receiveLimit))
		r.must(err)
		err = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("k")}}})
		for err == nil {
			_, err = stream.Recv()
		}
	})
	return count.Load(), err
}

func TestEarlierFailuresDoNotUseUpTheTriesForAnUnsplitBacklog(t *testing.T) {
	streams, err := watchScript(t, func(stream int64) []int {
		return map[int64][]int{4: {receiveLimit}, 5: {1}}[stream]
	})
	assert.Equal(t, codes.DeadlineExceeded, status.Code(err), "%v", err)
	assert.GreaterOrEqual(t, streams, int64(5))
}

func TestAnEventAboveTheLimitEndsAStreamThatDeliversOthers(t *testing.T) {
	streams, err := watchScript(t, func(stream int64) []int {
		if stream > 50 {
			return []int{1}
		}
		return []int{1, receiveLimit}
	})
	assert.ErrorContains(t, err, "larger than max")
	assert.EqualValues(t, 4, streams)
}
