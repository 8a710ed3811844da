// Package keepalive makes etcd's streams outlive any member.
//
// It works below clientv3, on the gRPC stream. When a member fails, each watch is
// re-created on another from its own cursor, and unanswered lease renewals are sent
// again, while the caller sees one unbroken stream.
package keepalive

import (
	"context"
	"errors"
	"io"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	grpckeepalive "google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/retry"
)

// Pings returns HTTP/2 ping settings that etcd's enforcement policy accepts. Failover does
// not need them. A ping that times out ends every call on its connection, which is unsafe
// for a Lock or Campaign that waits there.
func Pings() grpckeepalive.ClientParameters {
	return grpckeepalive.ClientParameters{Time: timing.HTTP2Ping, Timeout: timing.HTTP2PingTimeout}
}

// streamsPerMember is how many watch streams of one connection keep together. Each
// member that carries one has to be probed, so spreading a few is not worth it.
const streamsPerMember = 32

// opener opens the streams of one gRPC channel.
type opener struct {
	*channel.Channel
	cfg retry.Config
	options

	watchStreams atomic.Int64
}

func (o *opener) report(e retry.Event) {
	if o.cfg.Observer != nil {
		o.cfg.Observer(e)
	}
}

// open starts a stream, using streamer for each of its attempts.
func (o *opener) open(ctx context.Context, desc *grpc.StreamDesc, method string, streamer grpc.Streamer, opts []grpc.CallOption) (grpc.ClientStream, error) {
	m, listed := rpc.Lookup(method)
	s := stream{opener: o, ctx: ctx, desc: desc, method: m, streamer: streamer, opts: opts}
	s.route = pool.Route{Need: rpc.NeedLocalRead, FailFast: rpc.FailsFast(opts)}
	switch {
	case method == pb.Watch_Watch_FullMethodName:
		return o.openWatch(s)
	case method == pb.Lease_LeaseKeepAlive_FullMethodName:
		return openLease(s)
	case !desc.ClientStreams || listed:
		return newRestarted(s), nil
	}
	conn, err := s.Pool.Await(ctx, s.route)
	if err != nil {
		return nil, err
	}
	return streamer(&pool.Directed{Context: s.Outgoing(ctx, s.Token(ctx), false), Conn: conn, Link: conn.Link()}, desc, s.ClientConn, method, opts...)
}

func (o *opener) openWatch(s stream) (grpc.ClientStream, error) {
	s.route.Need, s.route.Group = rpc.NeedStream, uint64(o.watchStreams.Add(1)-1)/streamsPerMember
	r := &resumed[pb.WatchRequest, pb.WatchResponse, *pb.WatchResponse]{
		stream: s,
		handOver: func(to, from *pb.WatchResponse) {
			to.Header, to.WatchId, to.Events, to.Fragment = from.Header, from.WatchId, from.Events, from.Fragment
			to.Created, to.Canceled, to.CancelReason, to.CompactRevision = from.Created, from.Canceled, from.CancelReason, from.CompactRevision
			to.ProtoReflect().SetUnknown(from.ProtoReflect().GetUnknown())
		},
	}
	done := r.own()
	watches := newWatchSet(o.forClientv3)
	watches.askForFragments = rpc.ReceiveLimit(s.opts) < math.MaxInt32
	r.protocol = &watchProtocol{watchSet: watches, stream: &r.stream}
	return r.start(func(err error) { o.watchStreams.Add(-1); done(err) })
}

// openLease goes to the leader under every policy. A follower forwards renewals one at a time.
func openLease(s stream) (grpc.ClientStream, error) {
	s.route.Need, s.route.PreferLeader = rpc.NeedWrite, true
	r := &resumed[pb.LeaseKeepAliveRequest, pb.LeaseKeepAliveResponse, *pb.LeaseKeepAliveResponse]{
		stream:   s,
		protocol: &leaseProtocol{renewals: newRenewals(), pool: s.Pool},
		handOver: func(to, from *pb.LeaseKeepAliveResponse) { to.Header, to.ID, to.TTL = from.Header, from.ID, from.TTL },
	}
	return r.start(r.own())
}

// own gives the stream a context that also ends with the connection, and takes
// over the options that must fire once, not once per attempt. done ends the stream.
func (s *stream) own() (done func(error)) {
	var finishers []func(error)
	s.opts = slices.DeleteFunc(slices.Clone(s.opts), func(opt grpc.CallOption) bool {
		o, ok := opt.(grpc.OnFinishCallOption)
		if ok {
			finishers = append(finishers, o.OnFinish)
		}
		return ok
	})
	ctx, cancel := context.WithCancel(s.ctx)
	s.ctx = ctx
	unhook := context.AfterFunc(s.Pool.Context(), cancel)
	context.AfterFunc(ctx, func() { unhook() })
	var once sync.Once
	return func(err error) {
		if err == io.EOF {
			err = nil
		}
		once.Do(func() {
			cancel()
			notify := func() {
				for _, finish := range finishers {
					finish(err)
				}
			}
			if s.desc.ClientStreams && len(finishers) > 0 {
				go notify() // Close waits for the stream's goroutine, and a callback may call Close
			} else {
				notify()
			}
		})
	}
}

// ended returns the error for a stream whose caller or connection is gone, or nil.
func (s *stream) ended() error {
	switch {
	case s.Pool.Context().Err() != nil:
		return pool.ErrClosed
	case s.ctx.Err() != nil:
		return status.FromContextError(s.ctx.Err()).Err()
	}
	return nil
}

// leave ends an attempt so that the stream goes on elsewhere.
func (s *stream) leave(a *attempt, why string) {
	s.Pool.Debug("moving an etcd stream", zap.String("method", s.method.Name), zap.String("from", a.conn.Name()), zap.String("reason", why))
	s.report(retry.Event{Kind: retry.StreamMoved, Method: s.method.Name, Endpoint: a.conn.Name(), Err: errors.New(why)})
	a.cancel(failover{})
}
