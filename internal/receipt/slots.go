package receipt

import (
	"context"
	"fmt"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/unary"
)

const (
	// maxSlots bounds a client's receipts. Further concurrent writes wait for one.
	maxSlots = 4096
)

// slot is one receipt key. It serves one write at a time.
type slot struct {
	number int
	// key is empty until the slot has been opened under lease.
	key   []byte
	lease int64
	// revision and version are the key's as last seen, and writes counts its uses.
	revision, version int64
	writes            uint64
}

func (s *slot) see(receipt *mvccpb.KeyValue) {
	s.revision, s.version = receipt.GetModRevision(), receipt.GetVersion()
}

// advance records a write of the client's own.
func (s *slot) advance(h *pb.ResponseHeader) { s.revision, s.version = h.GetRevision(), s.version+1 }

// slots hands out receipt keys, and keeps alive the lease that they hang on.
type slots struct {
	next    unary.Sender
	channel *channel.Channel
	// prefix is the part of every key before the lease's ID.
	prefix string

	// taken has an element for each slot in use, and granting one while the lease is replaced.
	taken, granting chan struct{}

	// mu guards the fields below.
	mu    sync.Mutex
	free  []*slot
	made  int
	lease int64
}

func newSlots(next unary.Sender, ch *channel.Channel, prefix string) *slots {
	return &slots{next: next, channel: ch, prefix: prefix, taken: make(chan struct{}, maxSlots), granting: make(chan struct{}, 1)}
}

func acquire(ctx context.Context, semaphore chan struct{}) error {
	select {
	case semaphore <- struct{}{}:
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

func (s *slots) take(ctx context.Context) (*slot, error) {
	if err := acquire(ctx, s.taken); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := len(s.free); n > 0 {
		taken := s.free[n-1]
		s.free = s.free[:n-1]
		return taken, nil
	}
	s.made++
	return &slot{number: s.made}, nil
}

// giveBack frees a slot even if its write's outcome is unknown. The next write
// requires the same revision, so at most one of the two is applied.
func (s *slots) giveBack(used *slot) {
	s.mu.Lock()
	s.free = append(s.free, used)
	s.mu.Unlock()
	<-s.taken
}

// open puts the slot's key on the lease if need be, and learns its revision. That is a write
// of its own, so that no user's write ever depends on a key's absence, which can recur.
func (s *slots) open(r *unary.Request, target *slot) error {
	for dead := int64(0); ; {
		lease, err := s.leaseOtherThan(r, dead)
		if err != nil {
			return err
		}
		key := fmt.Appendf(nil, "%s%016x/%d", s.prefix, lease, target.number)
		resp := &pb.TxnResponse{}
		create := r.Aside(pb.KV_Txn_FullMethodName, &pb.TxnRequest{
			Compare: []*pb.Compare{{Key: key, Target: pb.Compare_LEASE, Result: pb.Compare_NOT_EQUAL, TargetUnion: &pb.Compare_Lease{Lease: lease}}},
			Success: []*pb.RequestOp{rpc.PutOp(key, []byte("0"), lease), rpc.GetOp(key)},
			Failure: []*pb.RequestOp{rpc.GetOp(key)},
		}, resp)
		switch err := sendHarmless(s.next, create); {
		case rpc.Is(err, rpctypes.ErrGRPCLeaseNotFound):
			dead = lease
			continue
		case rpc.Is(err, rpctypes.ErrGRPCPermissionDenied):
			return status.Errorf(codes.PermissionDenied, "exactly-once writes need permission to read and write the keys under %q", s.prefix)
		case err != nil:
			return err
		}
		target.key, target.lease = key, lease
		target.see(receiptIn(resp))
		return nil
	}
}

func (s *slots) leaseOtherThan(r *unary.Request, dead int64) (int64, error) {
	if err := acquire(r.Ctx, s.granting); err != nil {
		return 0, err
	}
	defer func() { <-s.granting }()
	if lease := s.currentLease(); lease != 0 && lease != dead {
		return lease, nil
	}
	resp := &pb.LeaseGrantResponse{}
	grant := r.Aside(pb.Lease_LeaseGrant_FullMethodName, &pb.LeaseGrantRequest{TTL: int64(timing.ReceiptTTL.Seconds())}, resp)
	if err := s.next.Send(grant).Err; err != nil {
		return 0, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lease == 0 {
		s.channel.Pool.Go(s.keepAlive)
	}
	s.lease = resp.GetID()
	return s.lease, nil
}

func (s *slots) currentLease() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lease
}

// keepAlive ignores failures. If the lease is lost, the next write finds out and takes another.
func (s *slots) keepAlive() {
	ticker := time.NewTicker(timing.ReceiptRenewal)
	defer ticker.Stop()
	for closing := s.channel.Pool.Context(); ; {
		select {
		case <-closing.Done():
			return
		case <-ticker.C:
		}
		ctx, cancel := context.WithTimeout(closing, timing.ReceiptRenewal)
		stream, err := pb.NewLeaseClient(s.channel.ClientConn).LeaseKeepAlive(ctx)
		if err == nil && stream.Send(&pb.LeaseKeepAliveRequest{ID: s.currentLease()}) == nil {
			_, _ = stream.Recv()
		}
		cancel()
	}
}
