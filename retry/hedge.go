package retry

import (
	"context"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
)

const (
	// maxHedges bounds the hedges started by one attempt, and maxHedgeDepth the hedges of hedges.
	maxHedges, maxHedgeDepth = 3, 8
	// hedgePoll is how often a hedge is reconsidered while it waits for the budget, or runs.
	hedgePoll = 20 * time.Millisecond
)

// tryHedge runs the read again if there is evidence that this would be quicker, and reports
// whether that answered the call. In an election there is none.
func (s *supervisor) tryHedge(v *balancer.View, m health.Member, stuck bool) bool {
	plan, retired := s.call.plan, s.Link.Retired()
	if s.hedges >= maxHedges || len(s.beside) >= maxHedgeDepth {
		return false
	}
	othersServe := v.Quorum == health.Proven || plan.need == balancer.LocalRead && !m.Answering
	outrun := (m.State != health.Healthy || retired) && othersServe && !s.overdue.IsZero()
	// etcd forwards a TTL query to the leader, and a leader change does not abort that.
	forwardLost := !plan.provesQuorum && plan.need == balancer.Read && s.term != 0 && v.Term > s.term
	proven := forwardLost || outrun && (m.State.Out() || retired)
	if !proven && !outrun && (!stuck || s.hedges > 0) {
		return false
	}
	beside := append(slices.Clip(s.beside), s.conn)
	route := balancer.Route{Need: plan.need, Shape: s.call.shape(), Avoid: beside}
	conn := s.call.pool.Choose(route)
	// Through a proxy, or over a new connection, the same endpoint leads elsewhere.
	if conn == nil || slices.Contains(beside, conn) && !m.Proxy && !retired {
		return false
	}
	cost := hedgeCost(plan.class)
	if proven {
		cost = 0
	}
	if !s.call.hedgeBudget.spend(cost) {
		s.reached(s.now.Add(hedgePoll))
		return false
	}
	s.call.Report(Event{Kind: Hedged, Method: s.call.method, Endpoint: conn.Name()})
	began := time.Now()
	// If the first reply turns out to be on its way, the second would only take the link from it.
	arriving := func() bool { return !proven && conn.Link() != s.Link && s.Link.ReceivedLargeSince(began) }
	if s.overtaken = s.runHedge(conn, beside, arriving); s.overtaken == nil {
		if !arriving() { // else it may have been another call's reply
			s.hedges++
		}
		s.reached(s.now.Add(hedgePoll))
		return false
	}
	s.call.hedgeBudget.earn(cost)
	return true
}

// hedge is a second attempt at a read. It has its own place for everything that a
// call writes to, since the first attempt is still running.
type hedge struct {
	*result
	reply           any
	header, trailer metadata.MD
	peer            peer.Peer
}

// runHedge returns the hedge if it got an answer that another try would not better.
func (a *attempt) runHedge(conn *balancer.Conn, beside []*balancer.Conn, needless func() bool) *hedge {
	h := &hedge{reply: reflect.New(reflect.TypeOf(a.reply).Elem()).Interface()}
	opts := []grpc.CallOption{grpc.Header(&h.header), grpc.Trailer(&h.trailer), grpc.Peer(&h.peer)}
	for _, opt := range a.call.opts {
		switch opt.(type) {
		case grpc.HeaderCallOption, grpc.TrailerCallOption, grpc.PeerCallOption, grpc.OnFinishCallOption:
		default:
			opts = append(opts, opt)
		}
	}
	// The hedge ends with the attempt, but must not inherit its headers.
	ctx, cancel := context.WithCancel(a.call.ctx)
	defer cancel()
	defer context.AfterFunc(a.Context, cancel)()
	var poll atomic.Pointer[time.Timer]
	poll.Store(time.AfterFunc(time.Hour, func() {
		if needless() {
			cancel()
		} else if ctx.Err() == nil {
			poll.Load().Reset(hedgePoll)
		}
	}))
	poll.Load().Reset(hedgePoll)
	defer poll.Load().Stop()
	h.result = a.call.try(ctx, conn, h.reply, opts, beside)
	if h.err != nil && h.rule.Action != Return && h.rule.Action != LogIn {
		return nil
	}
	return h
}

// handOver gives the hedge's answer to the caller of the attempt that it overtook.
func (h *hedge) handOver(reply any, opts []grpc.CallOption) *result {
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
	return h.result
}
