package client_test

import (
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/outrigger/outrigger/tests/fake"
)

// A member that has been given up on would undo or finish these at any later time.
func TestCallsOfTheLockAndElectionServicesAreNeverGivenUp(t *testing.T) {
	for _, method := range []string{
		"/v3lockpb.Lock/Lock", "/v3lockpb.Lock/Unlock", "/v3electionpb.Election/Campaign", "/v3electionpb.Election/Proclaim",
	} {
		for name, fault := range map[string]fake.Fault{"isolated": fake.Isolated, "blackholed": fake.Blackholed} {
			t.Run(method+"/"+name, func(t *testing.T) {
				simulateWith(t, fake.Config{ServerOptions: []grpc.ServerOption{grpc.UnknownServiceHandler(answerAfter(10 * time.Minute))}}, func(r *rig) {
					r.connect()
					time.AfterFunc(time.Second, func() { r.leader.SetFaults(fault); r.cluster.Elect(r.follower) })
					time.AfterFunc(5*time.Minute, func() { r.leader.SetFaults(fake.None) })
					r.must(r.cli.ActiveConnection().Invoke(r.Context(), method, &emptypb.Empty{}, &emptypb.Empty{}))
					r.expect(r.cluster.Calls(method) == 1, "sent %d times", r.cluster.Calls(method))
				})
			})
		}
	}
}

func answerAfter(d time.Duration) grpc.StreamHandler {
	return func(_ any, stream grpc.ServerStream) error {
		select {
		case <-time.After(d):
			return stream.SendMsg(&emptypb.Empty{})
		case <-stream.Context().Done():
			return stream.Context().Err()
		}
	}
}
