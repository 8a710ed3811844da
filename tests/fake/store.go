package fake

import (
	"bytes"
	"cmp"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// Store holds the latest version of each key. Only watches see its history: it ignores
// the options of a read that sort, limit or go back in time.
type Store struct {
	// mu guards the fields below. A KeyValue never changes once stored.
	mu       sync.Mutex
	revision int64
	keys     map[string]*mvccpb.KeyValue
	puts     []*mvccpb.KeyValue
}

func newStore() *Store { return &Store{revision: 1, keys: map[string]*mvccpb.KeyValue{}} }

// Revision returns the store's revision.
func (s *Store) Revision() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.revision
}

// Version returns how often the key has been written since it was created.
func (s *Store) Version(key string) int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.keys[key].GetVersion()
}

func (s *Store) apply(r *pb.TxnRequest) (*pb.TxnResponse, int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	resp := s.txn(r, s.revision+1)
	return resp, s.revision
}

// txn makes all its changes at the revision next.
func (s *Store) txn(r *pb.TxnRequest, next int64) *pb.TxnResponse {
	resp, ops := &pb.TxnResponse{Succeeded: true}, r.Success
	if slices.ContainsFunc(r.Compare, func(c *pb.Compare) bool { return !s.holds(c) }) {
		resp.Succeeded, ops = false, r.Failure
	}
	for _, op := range ops {
		out := &pb.ResponseOp{}
		switch op := op.Request.(type) {
		case *pb.RequestOp_RequestRange:
			kvs := s.find(op.RequestRange.Key, op.RequestRange.RangeEnd)
			out.Response = &pb.ResponseOp_ResponseRange{ResponseRange: &pb.RangeResponse{Kvs: kvs, Count: int64(len(kvs))}}
		case *pb.RequestOp_RequestPut:
			put := op.RequestPut
			old := s.keys[string(put.Key)]
			s.revision, s.keys[string(put.Key)] = next, &mvccpb.KeyValue{
				Key: put.Key, Value: put.Value, Lease: put.Lease,
				CreateRevision: cmp.Or(old.GetCreateRevision(), next), ModRevision: next, Version: old.GetVersion() + 1,
			}
			s.puts = append(s.puts, s.keys[string(put.Key)])
			out.Response = &pb.ResponseOp_ResponsePut{ResponsePut: &pb.PutResponse{}}
		case *pb.RequestOp_RequestDeleteRange:
			kvs := s.find(op.RequestDeleteRange.Key, op.RequestDeleteRange.RangeEnd)
			for _, kv := range kvs {
				delete(s.keys, string(kv.Key))
				s.revision = next
			}
			out.Response = &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: &pb.DeleteRangeResponse{Deleted: int64(len(kvs))}}
		case *pb.RequestOp_RequestTxn:
			out.Response = &pb.ResponseOp_ResponseTxn{ResponseTxn: s.txn(op.RequestTxn, next)}
		}
		resp.Responses = append(resp.Responses, out)
	}
	return resp
}

func (s *Store) find(key, end []byte) (kvs []*mvccpb.KeyValue) {
	for k, kv := range s.keys {
		if len(end) == 0 && k == string(key) || k >= string(key) && (k < string(end) || string(end) == "\x00") {
			kvs = append(kvs, kv)
		}
	}
	slices.SortFunc(kvs, func(a, b *mvccpb.KeyValue) int { return bytes.Compare(a.Key, b.Key) })
	return kvs
}

func (s *Store) holds(c *pb.Compare) bool {
	kv := s.keys[string(c.Key)]
	if kv == nil && c.Target == pb.Compare_VALUE {
		return false
	}
	order := map[pb.Compare_CompareTarget]int{
		pb.Compare_VERSION: cmp.Compare(kv.GetVersion(), c.GetVersion()),
		pb.Compare_CREATE:  cmp.Compare(kv.GetCreateRevision(), c.GetCreateRevision()),
		pb.Compare_MOD:     cmp.Compare(kv.GetModRevision(), c.GetModRevision()),
		pb.Compare_LEASE:   cmp.Compare(kv.GetLease(), c.GetLease()),
		pb.Compare_VALUE:   bytes.Compare(kv.GetValue(), c.GetValue()),
	}[c.Target]
	return map[pb.Compare_CompareResult]bool{
		pb.Compare_EQUAL: order == 0, pb.Compare_NOT_EQUAL: order != 0, pb.Compare_LESS: order < 0, pb.Compare_GREATER: order > 0,
	}[c.Result]
}
