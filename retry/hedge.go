package retry

import (
	"context"
	"reflect"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/wait"
)

const (
	// maxHedges bounds the hedges started by one attempt, and maxHedgeDepth the hedges of hedges.
	maxHedges, maxHedgeDepth = 3, 8
)

// tryHedge runs the read again if there is evidence that this would be quicker, and reports
// whether that answered the call. In an election there is none.
func (s *supervisor) tryHedge(v *pool.View, m health.Member, stuck bool) bool {
	plan, retired := &s.request.Plan, s.Link.Retired()
	if s.hedges >= maxHedges || len(s.beside) >= maxHedgeDepth {
		return false
	}
	othersServe := v.Quorum == health.Proven || plan.Need == rpc.NeedLocalRead && !m.Answering
	outrun := (m.State != health.Healthy || retired) && othersServe && !s.overdue.IsZero()
	// etcd forwards a TTL query to the leader, and a leader change does not abort that.
	forwardLost := !plan.ProvesQuorum && plan.Need == rpc.NeedRead && s.term != 0 && v.Term > s.term
	proven := forwardLost || outrun && (m.State.Out() || retired)
	if !proven && !outrun && (!stuck || s.hedges > 0) {
		return false
	}
	beside := append(slices.Clip(s.beside), s.conn)
	route := pool.Route{Need: plan.Need, Shape: s.request.Plan.Shape, Avoid: beside}
	conn := s.request.Pool.Choose(route)
	// Through a proxy, or over a new connection, the same endpoint leads elsewhere.
	if conn == nil || slices.Contains(beside, conn) && !m.Proxy && !retired {
		return false
	}
	cost := hedgeCost(plan.Class)
	if proven {
		cost = 0
	}
	if !s.request.hedgeBudget.spend(cost) {
		s.reached(s.now.Add(timing.HedgePoll))
		return false
	}
	s.request.report(Event{Kind: Hedged, Method: s.request.Plan.Method.Name, Endpoint: conn.Name()})
	began := time.Now()
	// If the first reply turns out to be on its way, the second would only take the link from it.
	arriving := func() bool { return !proven && conn.Link() != s.Link && s.Link.ReceivedLargeSince(began) }
	s.overtaken = s.runHedge(conn, beside, arriving)
	if s.overtaken == nil {
		if !arriving() { // else it may have been another call's reply
			s.hedges++
		}
		s.reached(s.now.Add(timing.HedgePoll))
		return false
	}
	s.request.hedgeBudget.earn(cost)
	return true
}

// hedge is a second attempt at a read. It has its own place for everything that a
// call writes to, since the first attempt is still running.
type hedge struct {
	*attemptEnd
	reply           any
	header, trailer metadata.MD
	peer            peer.Peer
}

// runHedge returns the hedge if it got an answer that another try would not better.
func (a *attempt) runHedge(conn *pool.Conn, beside []*pool.Conn, needless func() bool) *hedge {
	h := &hedge{reply: reflect.New(reflect.TypeOf(a.reply).Elem()).Interface()}
	opts := append(rpc.WithoutReports(a.request.Opts), grpc.Header(&h.header), grpc.Trailer(&h.trailer), grpc.Peer(&h.peer))
	// The hedge ends with the attempt, but must not inherit its headers.
	ctx, cancel := context.WithCancel(a.request.Ctx)
	defer cancel()
	defer context.AfterFunc(a.Context, cancel)()
	poll := wait.Recheck(timing.HedgePoll, func() time.Duration {
		if needless() || ctx.Err() != nil {
			cancel()
			return 0
		}
		return timing.HedgePoll
	})
	defer poll.Stop()
	h.attemptEnd = a.request.try(ctx, conn, h.reply, opts, beside)
	if h.err != nil && h.rule.Action != rpc.Return && h.rule.Action != rpc.LogIn {
		return nil
	}
	return h
}

// handOver gives the hedge's answer to the caller of the attempt that it overtook.
func (h *hedge) handOver(reply any, opts []grpc.CallOption) *attemptEnd {
	if message, ok := reply.(proto.Message); ok {
		answer, _ := h.reply.(proto.Message)
		proto.Reset(message)
		proto.Merge(message, answer)
	} else {
		reflect.ValueOf(reply).Elem().Set(reflect.ValueOf(h.reply).Elem())
	}
	for _, opt := range opts {
		switch o := opt.(type) {
		case grpc.HeaderCallOption:
			*o.HeaderAddr = h.header
		case grpc.TrailerCallOption:
			*o.TrailerAddr = h.trailer
		case grpc.PeerCallOption:
			*o.PeerAddr = h.peer
		}
	}
	return h.attemptEnd
}
