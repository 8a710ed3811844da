package batch

import (
	"hash/maphash"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

const (
	// sizeSlots is how many reads are remembered. One that is forgotten is judged by its request again.
	sizeSlots = 2048
	// maxSmallCount is how many keys a small range may cover. etcd counts them all, whatever the limit.
	maxSmallCount = 512
)

// sizes remembers which ranges were small, and which keys large. It takes no lock.
type sizes struct {
	seed maphash.Seed
	// Each slot holds a read's hash, whose lowest bit says whether it was small.
	slots atomic.Pointer[[sizeSlots]atomic.Uint64]
}

func (s *sizes) identify(req *pb.RangeRequest) uint64 {
	type options struct {
		key, end            uint64
		limit               int64
		keysOnly, countOnly bool
	}
	return maphash.Comparable(s.seed, options{
		maphash.Bytes(s.seed, req.GetKey()), maphash.Bytes(s.seed, req.GetRangeEnd()), req.GetLimit(), req.GetKeysOnly(), req.GetCountOnly(),
	}) &^ 1
}

func (s *sizes) lookup(read uint64) (small, known bool) {
	slots := s.slots.Load()
	if slots == nil {
		return false, false
	}
	slot := slots[read>>1%sizeSlots].Load()
	return slot&1 == 1, slot&^1 == read
}

// note records the reply to a call, and returns its size if that is a read's.
func (s *sizes) note(c *call, reply any) int {
	resp, ok := reply.(*pb.RangeResponse)
	if !ok {
		return 0
	}
	size, slot := sizeOf(resp), c.read
	if size <= maxOpBytes && resp.GetCount() <= maxSmallCount {
		if c.kind == gets {
			return size // as is assumed of any key
		}
		slot |= 1
	}
	if s.slots.Load() == nil {
		s.slots.CompareAndSwap(nil, new([sizeSlots]atomic.Uint64))
	}
	s.slots.Load()[c.read>>1%sizeSlots].Store(slot)
	return size
}

func sizeOf(resp *pb.RangeResponse) (size int) {
	for _, kv := range resp.GetKvs() {
		size += len(kv.GetKey()) + len(kv.GetValue())
	}
	return size
}
