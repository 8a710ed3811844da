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
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	grpckeepalive "google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/retry"
)

// Pings returns HTTP/2 ping settings that etcd's enforcement policy accepts. Failover does
// not need them. A ping that times out ends every call on its connection, which is unsafe
// for a Lock or Campaign that waits there.
func Pings() grpckeepalive.ClientParameters {
	return grpckeepalive.ClientParameters{Time: 30 * time.Second, Timeout: 10 * time.Second}
}

// Config configures [Streams]. The zero value suits generated stubs.
type Config struct {
	// HandBackRefusals is for clientv3, which closes a watch without an error if the
	// server cancels it. When etcd refuses to resume a watch, as after a permission
	// was revoked, the stream then breaks instead, so that clientv3 resumes its
	// watches itself and reports the refusal to the one concerned.
	HandBackRefusals bool
}

// streamsPerMember is how many watch streams of one connection keep together. Each
// member that carries one has to be probed, so spreading a few is not worth it.
const streamsPerMember = 32

// Streams opens the streams of one gRPC connection.
type Streams struct {
	cc     *grpc.ClientConn
	pool   *balancer.Pool
	caller *retry.Caller
	cfg    Config

	watchStreams atomic.Int64
}

// NewStreams returns the streams of cc, whose unary calls go through caller.
func NewStreams(cc *grpc.ClientConn, caller *retry.Caller, cfg Config) *Streams {
	return &Streams{cc: cc, pool: caller.Pool(), caller: caller, cfg: cfg}
}

// Open starts a stream, using streamer for each of its legs.
func (s *Streams) Open(ctx context.Context, desc *grpc.StreamDesc, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	j := journey{Streams: s, ctx: ctx, desc: desc, method: method, streamer: streamer, opts: opts}
	j.route = balancer.Route{Need: balancer.LocalRead, FailFast: balancer.FailsFast(opts)}
	switch {
	case method == pb.Watch_Watch_FullMethodName:
		return s.openWatch(j)
	case method == pb.Lease_LeaseKeepAlive_FullMethodName:
		return openLease(j)
	case !desc.ClientStreams || retry.TakesOneRequest(method):
		return newRestarted(j), nil
	}
	conn, err := s.pool.Await(ctx, j.route)
	if err != nil {
		return nil, err
	}
	return streamer(&balancer.Directed{Context: s.caller.Outgoing(ctx, s.caller.Token(ctx), false), Conn: conn, Link: conn.Link()}, desc, s.cc, method, opts...)
}

func (s *Streams) openWatch(j journey) (grpc.ClientStream, error) {
	j.route.Need, j.route.Group = balancer.Stream, uint64(s.watchStreams.Add(1)-1)/streamsPerMember
	stream := &resumed[pb.WatchRequest, pb.WatchResponse, *pb.WatchResponse]{
		journey: j,
		handOver: func(to, from *pb.WatchResponse) {
			to.Header, to.WatchId, to.Events, to.Fragment = from.Header, from.WatchId, from.Events, from.Fragment
			to.Created, to.Canceled, to.CancelReason, to.CompactRevision = from.Created, from.Canceled, from.CancelReason, from.CompactRevision
			to.ProtoReflect().SetUnknown(from.ProtoReflect().GetUnknown())
		},
	}
	done := stream.own()
	stream.protocol = &watchProtocol{ledger: newLedger(s.cfg.HandBackRefusals), journey: &stream.journey}
	if err := stream.start(func(err error) { s.watchStreams.Add(-1); done(err) }); err != nil {
		return nil, err
	}
	return stream, nil
}

// openLease goes to the leader under every policy. A follower forwards renewals one at a time.
func openLease(j journey) (grpc.ClientStream, error) {
	j.route.Need, j.route.PreferLeader = balancer.Write, true
	stream := &resumed[pb.LeaseKeepAliveRequest, pb.LeaseKeepAliveResponse, *pb.LeaseKeepAliveResponse]{
		journey:  j,
		protocol: &leaseProtocol{renewals: newRenewals(), pool: j.pool},
		handOver: func(to, from *pb.LeaseKeepAliveResponse) { to.Header, to.ID, to.TTL = from.Header, from.ID, from.TTL },
	}
	if err := stream.start(stream.own()); err != nil {
		return nil, err
	}
	return stream, nil
}

// own gives the journey a context that also ends with the connection, and takes
// over the options that must fire once, not once per leg. done ends the journey.
func (j *journey) own() (done func(error)) {
	var finishers []func(error)
	j.opts = slices.DeleteFunc(slices.Clone(j.opts), func(opt grpc.CallOption) bool {
		o, ok := opt.(grpc.OnFinishCallOption)
		if ok {
			finishers = append(finishers, o.OnFinish)
		}
		return ok
	})
	ctx, cancel := context.WithCancel(j.ctx)
	j.ctx = ctx
	unhook := context.AfterFunc(j.pool.Context(), cancel)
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
			if j.desc.ClientStreams && len(finishers) > 0 {
				go notify() // Close waits for the stream's goroutine, and a callback may call Close
			} else {
				notify()
			}
		})
	}
}

// ended returns the error for a journey whose caller or connection is gone, or nil.
func (j *journey) ended() error {
	switch {
	case j.pool.Context().Err() != nil:
		return grpc.ErrClientConnClosing //nolint:staticcheck // the value that gRPC itself returns
	case j.ctx.Err() != nil:
		return status.FromContextError(j.ctx.Err()).Err()
	}
	return nil
}

// leave ends a leg so that the journey goes on elsewhere.
func (j *journey) leave(l *leg, why string) {
	j.pool.Logger().Debug("moving an etcd stream", zap.String("method", j.method), zap.String("from", l.conn.Name()), zap.String("reason", why))
	j.caller.Report(retry.Event{Kind: retry.StreamMoved, Method: j.method, Endpoint: l.conn.Name(), Err: errors.New(why)})
	l.cancel(moveOn{})
}
