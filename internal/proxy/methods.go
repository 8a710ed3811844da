package proxy

import (
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/emptypb"
)

// A method is an RPC, with the types that carry its messages through the proxy.
type method struct {
	name                         string // the full gRPC name
	clientStreams, serverStreams bool
	request, reply               protoreflect.MessageType
}

func forwardedMethods() ([]method, error) {
	const lock, election = "/v3lockpb.Lock/", "/v3electionpb.Election/"
	observe := opaque(election + "Observe")
	observe.serverStreams = true
	methods := []method{
		opaque(lock + "Lock"), opaque(lock + "Unlock"),
		opaque(election + "Campaign"), opaque(election + "Proclaim"), opaque(election + "Leader"), opaque(election + "Resign"), observe,
	}
	for _, file := range []protoreflect.FileDescriptor{pb.File_rpc_proto, healthpb.File_grpc_health_v1_health_proto} {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for j := range service.Methods().Len() {
				m, err := described(service.Methods().Get(j))
				if err != nil {
					return nil, err
				}
				methods = append(methods, m)
			}
		}
	}
	return methods, nil
}

// opaque is a method whose generated types come only with the etcd server. Its messages pass
// as unknown fields. The reply's type has a header and nothing else, since the client reads
// the header, and each such reply has it as its first field.
func opaque(name string) method {
	return method{name: name, request: (&emptypb.Empty{}).ProtoReflect().Type(), reply: (&pb.DefragmentResponse{}).ProtoReflect().Type()}
}

func described(d protoreflect.MethodDescriptor) (m method, err error) {
	m = method{name: fmt.Sprintf("/%s/%s", d.Parent().FullName(), d.Name()), clientStreams: d.IsStreamingClient(), serverStreams: d.IsStreamingServer()}
	if m.request, err = protoregistry.GlobalTypes.FindMessageByName(d.Input().FullName()); err != nil {
		return m, err
	}
	m.reply, err = protoregistry.GlobalTypes.FindMessageByName(d.Output().FullName())
	return m, err
}
