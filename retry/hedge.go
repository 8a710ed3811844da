package retry

import (
	"context"
	"reflect"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/balancer"
)

// hedge is a second attempt at a read. It has its own place for everything that a
// call writes to, since the first attempt is still running.
type hedge struct {
	result
	reply           any
	header, trailer metadata.MD
	peer            peer.Peer
}

// runHedge returns the hedge if it got an answer that another try would not better.
func (a *attempt) runHedge(conn *balancer.Conn, beside []*balancer.Conn) *hedge {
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
	h.result = a.call.try(ctx, conn, h.reply, opts, beside)
	if h.err != nil && h.rule.Action != Return && h.rule.Action != LogIn {
		return nil
	}
	return h
}

// handOver gives the hedge's answer to the caller of the attempt that it overtook.
func (h *hedge) handOver(reply any, opts []grpc.CallOption) result {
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
