package client_test

import (
	"context"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/fake"
)

func TestARefusalThatOnlyAReadCausedProvesNothing(t *testing.T) {
	write, read, old := clientv3.OpPut("k", "v"), clientv3.OpGet("other"), clientv3.OpGet("other", clientv3.WithRev(1))
	txn := func(compares []clientv3.Cmp, ops ...clientv3.Op) clientv3.Op {
		return clientv3.OpTxn(compares, ops, nil)
	}
	compared := []clientv3.Cmp{clientv3.Compare(clientv3.Version("other"), "=", 0)}
	for name, tc := range map[string]struct {
		op       clientv3.Op
		refusal  error
		recorded retry.Outcome
	}{
		"compacted read":         {txn(nil, write, old), rpctypes.ErrGRPCCompacted, retry.Unknown},
		"future read":            {txn(compared, write, old), rpctypes.ErrGRPCFutureRev, retry.Unknown},
		"denied read":            {txn(nil, write, read), rpctypes.ErrGRPCPermissionDenied, retry.Unknown},
		"denied read, compared":  {txn(compared, write, read), rpctypes.ErrGRPCPermissionDenied, retry.NotApplied},
		"compacted read, nested": {txn(nil, write, txn(nil, old)), rpctypes.ErrGRPCCompacted, retry.NotApplied},
		"denied put":             {write, rpctypes.ErrGRPCPermissionDenied, retry.NotApplied},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.connect()
				r.leader.SetHook(failWith(tc.refusal))
				ctx, recorder := retry.WithRecorder(r.Context())
				_, err := r.cli.Do(ctx, tc.op)
				r.expect(err == rpctypes.Error(tc.refusal), "got %v", err)
				r.expect(retry.OutcomeOf(err) == retry.Unknown, "the error says %v", retry.OutcomeOf(err))
				r.expect(recorder.Last().Outcome == tc.recorded, "the record says %v", recorder.Last().Outcome)
			})
		})
	}
}

func TestOldReleasesAreNotSentAgainATxnThatOnlyItsReadsProtect(t *testing.T) {
	simulate(t, func(r *rig) {
		r.cluster.SetHook(func(_ context.Context, c fake.Call) (any, error) {
			resp, err := c.Serve()
			if status, ok := resp.(*pb.StatusResponse); ok {
				status.Version = "3.4.23"
			}
			if c.Method == batch {
				return nil, rpctypes.ErrGRPCAuthOldRevision
			}
			return resp, err
		})
		r.connect()
		_, err := r.cli.Txn(r.Context()).Then(clientv3.OpGet("k"), clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpPut("k", "v")}, nil)).Commit()
		r.expect(retry.OutcomeOf(err) == retry.Unknown && r.cluster.Store.Version("k") == 1, "version %d: %v", r.cluster.Store.Version("k"), err)
	})
}

func TestASizeLimitTellsARequestFromItsReply(t *testing.T) {
	request := &pb.PutRequest{Key: []byte("k"), Value: make([]byte, 2000)}
	reply := &pb.PutResponse{Header: &pb.ResponseHeader{}}
	for proto.Size(reply) < proto.Size(request) {
		reply.ProtoReflect().SetUnknown(append(reply.ProtoReflect().GetUnknown(), 15<<3, 0))
	}
	for name, tc := range map[string]struct {
		server  grpc.ServerOption
		client  grpc.CallOption
		request *pb.PutRequest
		applied bool
	}{
		"request, at the client":                {grpc.EmptyServerOption{}, grpc.MaxCallSendMsgSize(1000), request, false},
		"request, at the server":                {grpc.MaxRecvMsgSize(1000), grpc.EmptyCallOption{}, request, false},
		"reply, at the server":                  {grpc.MaxSendMsgSize(1000), grpc.EmptyCallOption{}, &pb.PutRequest{Key: []byte("k")}, true},
		"reply, at the client":                  {grpc.EmptyServerOption{}, grpc.MaxCallRecvMsgSize(1000), &pb.PutRequest{Key: []byte("k")}, true},
		"reply as long as the request, at ours": {grpc.EmptyServerOption{}, grpc.MaxCallRecvMsgSize(1000), request, true},
	} {
		t.Run(name, func(t *testing.T) {
			simulateWith(t, fake.Config{ServerOptions: []grpc.ServerOption{tc.server}}, func(r *rig) {
				r.connect()
				r.expect(proto.Size(reply) == proto.Size(request), "the sizes differ")
				r.leader.SetHook(on(put, func(_ context.Context, c fake.Call) (any, error) {
					_, err := c.Serve()
					return reply, err
				}))
				_, err := pb.NewKVClient(r.cli.ActiveConnection()).Put(r.Context(), tc.request, tc.client)
				r.expect(err != nil && (r.cluster.Store.Version("k") == 1) == tc.applied, "version %d: %v", r.cluster.Store.Version("k"), err)
				r.expect((retry.OutcomeOf(err) == retry.NotApplied) != tc.applied, "%v: %v", retry.OutcomeOf(err), err)
			})
		})
	}
}
