package rpc

import (
	"context"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// RequiresLeader reports whether ctx came from clientv3.WithRequireLeader.
func RequiresLeader(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	return slices.Contains(md[rpctypes.MetadataRequireLeaderKey], rpctypes.MetadataHasLeader)
}

// LastOption returns the option of type T that is in force, if there is one.
func LastOption[T grpc.CallOption](opts []grpc.CallOption) (last T, found bool) {
	for _, opt := range slices.Backward(opts) {
		last, found = opt.(T)
		if found {
			break
		}
	}
	return last, found
}

// FailsFast reports whether a call's options turn wait-for-ready off.
func FailsFast(opts []grpc.CallOption) bool {
	o, _ := LastOption[grpc.FailFastCallOption](opts)
	return o.FailFast
}

// ReceiveLimit is the size of the largest reply that a call takes.
func ReceiveLimit(opts []grpc.CallOption) int {
	if o, ok := LastOption[grpc.MaxRecvMsgSizeCallOption](opts); ok {
		return o.MaxRecvMsgSize
	}
	return 4 << 20 // gRPC's default
}

// ReportsBack is true of an option by which gRPC tells the caller something of one attempt.
func ReportsBack(opt grpc.CallOption) bool {
	switch opt.(type) {
	case grpc.HeaderCallOption, grpc.TrailerCallOption, grpc.PeerCallOption, grpc.OnFinishCallOption:
		return true
	}
	return false
}

// WithoutReports returns the options for a request that runs beside the caller's own.
func WithoutReports(opts []grpc.CallOption) []grpc.CallOption {
	return slices.DeleteFunc(slices.Clone(opts), ReportsBack)
}

// CheckSendLimit returns gRPC's error for a request that it would not send, or nil.
func CheckSendLimit(req any, opts []grpc.CallOption) error {
	message, _ := req.(proto.Message)
	if o, ok := LastOption[grpc.MaxSendMsgSizeCallOption](opts); ok && proto.Size(message) > o.MaxSendMsgSize {
		return status.Errorf(codes.ResourceExhausted, "%s (%d vs. %d)", sendLimitMessage, proto.Size(message), o.MaxSendMsgSize)
	}
	return nil
}
