package keepalive

import (
	"bytes"
	"errors"
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/rpc"
)

// These end all watches of a stream. The watcher's copy of the data is then wrong,
// and it has to read afresh.
var (
	// ErrHistoryRewound means that the cluster no longer has revisions that it had reported.
	ErrHistoryRewound = status.Error(codes.FailedPrecondition, "outrigger: the cluster's history went back, as after a restore from a snapshot")
	// ErrClusterChanged means that the endpoints now belong to a cluster with another ID.
	ErrClusterChanged = status.Error(codes.FailedPrecondition, "outrigger: the endpoints now belong to another cluster, as after a restore from a snapshot")
)

// verifyHistory ends the stream if the cluster, and not just this member, lacks what the stream
// has seen. Only reads prove that. A header can be stale, and its term is after a snapshot.
func (p *watchProtocol) verifyHistory(a *attempt, created *pb.WatchResponse, locked func(func())) error {
	var w watch
	var seen lastEvent
	var floor int64
	var cluster uint64
	locked(func() {
		if len(p.awaiting) > 0 {
			w, seen, floor, cluster = *p.awaiting[0].create, p.lastEvent, p.floor, p.latest.GetClusterId()
			seen.key = bytes.Clone(seen.key)
		}
	})
	if w.request == nil {
		return nil
	}
	p.stream.NoteReadable(a.ctx, w.request.GetKey())
	checked := p.historyChecked
	p.historyChecked = true

	present := created.GetHeader()
	needsNow := joinedByProxy(created) && w.next == 0
	mayLag := !checked && floor > 0 && (joinedByProxy(created) || present.GetRevision() < floor)
	if needsNow || mayLag {
		var err error
		if present, err = p.readPresent(a, w.request.GetKey()); err != nil {
			return failover{cause: err}
		}
		if needsNow {
			created.Header = present
		}
	}

	var verdict error
	switch id := present.GetClusterId(); {
	case checked:
	case id != 0 && cluster != 0 && id != cluster:
		verdict = ErrClusterChanged
	case present.GetRevision() > 0 && present.GetRevision() < floor:
		verdict = ErrHistoryRewound
	case seen.revision > 0:
		// etcd's proxy, which takes no ID, answers serializable reads from a cache.
		lost, err := p.lacks(a, &seen, created.GetWatchId() == w.proposedID)
		if err != nil {
			return failover{cause: err}
		}
		if lost {
			verdict = ErrHistoryRewound
		}
	}
	if verdict == nil {
		return nil
	}
	var err error
	locked(func() {
		if len(p.watches) == 0 {
			p.forgetHistory()
		} else {
			err = fatal{verdict}
		}
	})
	return err
}

// readPresent reads a key that is being watched, which the user is sure to be allowed.
func (p *watchProtocol) readPresent(a *attempt, key []byte) (*pb.ResponseHeader, error) {
	if len(key) == 0 {
		key = []byte{0}
	}
	resp, err := p.read(a, &pb.RangeRequest{Key: key, CountOnly: true})
	if errors.Is(rpctypes.Error(err), rpctypes.ErrPermissionDenied) {
		// This member has yet to hear of a revocation, which must end one watch and not the stream.
		err = status.Error(codes.Unavailable, "outrigger: the member's permissions are out of date")
	}
	return resp.GetHeader(), err
}

// lacks reports whether the cluster's history has lost an event. A local read, which needs
// no quorum, is enough to show that it has not.
func (p *watchProtocol) lacks(a *attempt, event *lastEvent, local bool) (bool, error) {
	lost, err := event.contradicted(func(revision int64) (*mvccpb.KeyValue, error) {
		resp, err := p.read(a, &pb.RangeRequest{Key: event.key, Revision: revision, Serializable: local})
		if len(resp.GetKvs()) == 0 {
			return nil, err
		}
		return resp.GetKvs()[0], nil
	})
	lost = lost || errors.Is(rpctypes.Error(err), rpctypes.ErrFutureRev)
	switch {
	case lost && local:
		return p.lacks(a, event, false)
	case lost || err == nil:
		return lost, nil
	case rpc.RuleFor(err).Action == rpc.Return:
		return false, nil // compacted or forbidden: there is no telling
	}
	return false, err
}

// read goes the way that the stream goes: with its credentials, and below the caller's
// interceptors, which may change keys and values.
func (p *watchProtocol) read(a *attempt, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	s := p.stream
	method, _ := rpc.Lookup(pb.KV_Range_FullMethodName)
	read := newRestarted(stream{
		opener: s.opener, ctx: a.ctx, route: a.route, streamer: s.streamer,
		method: method, desc: &grpc.StreamDesc{}, opts: append(rpc.WithoutReports(s.opts), grpc.MaxCallRecvMsgSize(math.MaxInt32)),
	})
	resp := &pb.RangeResponse{}
	if err := read.SendMsg(req); err != nil {
		return nil, err
	}
	return resp, read.RecvMsg(resp)
}
