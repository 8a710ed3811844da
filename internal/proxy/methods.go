package proxy

import (
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	_ "google.golang.org/grpc/health/grpc_health_v1" // registers its message types
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/emptypb"
)

// messageTypes returns the types that carry a method's messages through the proxy.
func messageTypes(method string) (request, reply protoreflect.MessageType, err error) {
	// The lock and election types come only with the etcd server, so their messages pass as unknown
	// fields, even in a test that links them. The client reads a reply's header, which is the first
	// field of each, and all of this type.
	if strings.HasPrefix(method, "/v3lockpb.") || strings.HasPrefix(method, "/v3electionpb.") {
		return (&emptypb.Empty{}).ProtoReflect().Type(), (&pb.DefragmentResponse{}).ProtoReflect().Type(), nil
	}
	found, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(strings.ReplaceAll(method[1:], "/", ".")))
	if err != nil {
		return nil, nil, err
	}
	d := found.(protoreflect.MethodDescriptor)
	if request, err = protoregistry.GlobalTypes.FindMessageByName(d.Input().FullName()); err != nil {
		return nil, nil, err
	}
	reply, err = protoregistry.GlobalTypes.FindMessageByName(d.Output().FullName())
	return request, reply, err
}
