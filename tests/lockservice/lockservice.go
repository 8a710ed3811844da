// Package lockservice calls etcd's lock and election services without their generated
// stubs, which come only with the etcd server. tests/heavy holds it to those stubs.
package lockservice

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"
)

// The full gRPC names of the methods.
const (
	LockMethod     = "/v3lockpb.Lock/Lock"
	UnlockMethod   = "/v3lockpb.Lock/Unlock"
	CampaignMethod = "/v3electionpb.Election/Campaign"
)

// Lock waits for the named lock, and returns the key that holds it.
func Lock(ctx context.Context, conn grpc.ClientConnInterface, name string, lease clientv3.LeaseID) (key string, err error) {
	reply, err := invoke(ctx, conn, LockMethod, nameAndLease(name, lease))
	if err != nil {
		return "", err
	}
	number, kind, tagSize := protowire.ConsumeTag(reply)
	if number != 2 || kind != protowire.BytesType {
		return "", errors.New("the reply to Lock has no key")
	}
	key, size := protowire.ConsumeString(reply[tagSize:])
	return key, protowire.ParseError(size)
}

// Unlock releases the lock that key holds.
func Unlock(ctx context.Context, conn grpc.ClientConnInterface, key string) error {
	_, err := invoke(ctx, conn, UnlockMethod, firstField(key))
	return err
}

// Campaign waits to lead the named election.
func Campaign(ctx context.Context, conn grpc.ClientConnInterface, name string, lease clientv3.LeaseID) error {
	_, err := invoke(ctx, conn, CampaignMethod, nameAndLease(name, lease))
	return err
}

func firstField(value string) []byte {
	return protowire.AppendString(protowire.AppendTag(nil, 1, protowire.BytesType), value)
}

func nameAndLease(name string, lease clientv3.LeaseID) []byte {
	return protowire.AppendVarint(protowire.AppendTag(firstField(name), 2, protowire.VarintType), uint64(lease))
}

// invoke sends encoded fields, and returns those of the reply that follow its header.
func invoke(ctx context.Context, conn grpc.ClientConnInterface, method string, fields []byte) ([]byte, error) {
	req := &emptypb.Empty{}
	req.ProtoReflect().SetUnknown(fields)
	// This type has a header and nothing else, so the client sees the header as it does a stub's.
	reply := &pb.DefragmentResponse{}
	err := conn.Invoke(ctx, method, req, reply, grpc.StaticMethod())
	return reply.ProtoReflect().GetUnknown(), err
}
