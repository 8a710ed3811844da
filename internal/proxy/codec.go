package proxy

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// largeValue is the size from which a value is sent from where it lies.
const largeValue = 32 << 10

// codec is gRPC's own, but makes no copy of the large values in a read's reply. Those would
// double the memory of replies that wait for their callers, and multiply that of a shared one.
type codec struct{ encoding.CodecV2 }

func (c codec) Marshal(v any) (mem.BufferSlice, error) {
	resp, _ := v.(*pb.RangeResponse)
	if !slices.ContainsFunc(resp.GetKvs(), func(kv *mvccpb.KeyValue) bool { return len(kv.GetValue()) >= largeValue }) {
		return c.CodecV2.Marshal(v)
	}
	const kvsField, valueField = 2, 5
	var pieces mem.BufferSlice
	pending, err := proto.Marshal(&pb.RangeResponse{Header: resp.GetHeader(), More: resp.GetMore(), Count: resp.GetCount()})
	if err != nil {
		return nil, err
	}
	for _, kv := range resp.GetKvs() {
		rest, err := proto.Marshal(&mvccpb.KeyValue{
			Key: kv.GetKey(), CreateRevision: kv.GetCreateRevision(), ModRevision: kv.GetModRevision(), Version: kv.GetVersion(), Lease: kv.GetLease(),
		})
		if err != nil {
			return nil, err
		}
		value := kv.GetValue()
		if len(value) > 0 {
			rest = appendHead(rest, valueField, len(value))
		}
		pending = append(appendHead(pending, kvsField, len(rest)+len(value)), rest...)
		if len(value) < largeValue {
			pending = append(pending, value...)
		} else {
			pieces, pending = append(pieces, mem.SliceBuffer(pending), mem.SliceBuffer(value)), nil
		}
	}
	return append(pieces, mem.SliceBuffer(pending)), nil
}

// appendHead appends all of a field but its content.
func appendHead(wire []byte, field protowire.Number, length int) []byte {
	return protowire.AppendVarint(protowire.AppendTag(wire, field, protowire.BytesType), uint64(length))
}
