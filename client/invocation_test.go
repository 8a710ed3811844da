package client_test

import (
	"context"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/fake"
)

// onEachStreamShape runs a test for each way in which generic code describes a unary call.
func onEachStreamShape(t *testing.T, test func(r *rig, call func(method string, req, reply any) error)) {
	for name, desc := range map[string]grpc.StreamDesc{
		"unary": {}, "server stream": {ServerStreams: true}, "both ways": {ClientStreams: true, ServerStreams: true},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.connect()
				test(r, func(method string, req, reply any) error {
					stream, err := r.cli.ActiveConnection().NewStream(r.within(time.Minute), &desc, method)
					r.must(err)
					r.must(stream.SendMsg(req))
					r.must(stream.CloseSend())
					return stream.RecvMsg(reply)
				})
			})
		})
	}
}

func loseOneReply() fake.Hook {
	lost := false
	return func(_ context.Context, c fake.Call) (any, error) {
		resp, err := c.Serve()
		if !lost {
			lost = true
			c.Member.DropConns()
		}
		return resp, err
	}
}

func TestAWriteOnAStreamIsNotSentAgainAfterALostReply(t *testing.T) {
	onEachStreamShape(t, func(r *rig, call func(string, any, any) error) {
		r.cluster.SetHook(on(put, loseOneReply()))
		err := call(put, &pb.PutRequest{Key: []byte("k")}, &pb.PutResponse{})
		r.expect(retry.OutcomeOf(err) == retry.Unknown && r.cluster.Store.Version("k") == 1, "version %d: %v", r.cluster.Store.Version("k"), err)
	})
}

func TestAStreamRepeatsWhatACallWould(t *testing.T) {
	onEachStreamShape(t, func(r *rig, call func(string, any, any) error) {
		r.leader.SetHook(on(put, failWith(rpctypes.ErrGRPCNoLeader)))
		r.must(call(put, &pb.PutRequest{Key: []byte("k")}, &pb.PutResponse{}))
		r.expect(r.leader.Calls(put) == 1 && r.cluster.Store.Version("k") == 1, "a refused write: version %d", r.cluster.Store.Version("k"))

		r.cluster.SetHook(on(get, loseOneReply()))
		r.must(call(get, &pb.RangeRequest{Key: []byte("k")}, &pb.RangeResponse{}))
	})
}

func TestAnUnknownMethodIsAWriteWhateverItsRequest(t *testing.T) {
	const pop = "/queue.Queue/Pop"
	broken := grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error { return status.Error(codes.Unavailable, "broken") })
	simulateWith(t, fake.Config{ServerOptions: []grpc.ServerOption{broken}}, func(r *rig) {
		r.connect(client.WithReadBatching())
		conn, req := r.cli.ActiveConnection(), &pb.RangeRequest{Key: []byte("k")}
		r.expect(conn.Invoke(r.within(time.Minute), pop, req, &pb.RangeResponse{}) != nil, "the call succeeded")
		stream, err := conn.NewStream(r.within(time.Minute), &grpc.StreamDesc{ServerStreams: true}, pop)
		r.must(err)
		r.must(stream.SendMsg(req))
		r.expect(stream.RecvMsg(&pb.RangeResponse{}) != nil, "the stream succeeded")
		r.expect(r.cluster.Calls(pop) == 2, "two calls were sent %d times", r.cluster.Calls(pop))
	})
}
