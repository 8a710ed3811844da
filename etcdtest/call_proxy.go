package etcdtest

import (
	"context"
	"errors"
	"io"
	"math"
	"net"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/emptypb"
)

// A Message is one that passes through a [CallProxy].
type Message struct {
	// Method is the full gRPC method name.
	Method string
	// Reply tells the member's messages from the client's.
	Reply bool
	// Data is the encoded message.
	Data []byte
}

// A CallProxy is a plaintext HTTP/2 proxy that gives each call or stream to the next of its
// members, sick or not. In front of one member, it is a path that can hold chosen calls.
type CallProxy struct {
	// Endpoint is the proxy's URL.
	Endpoint string

	backends []*grpc.ClientConn
	turn     atomic.Uint64
	holds    atomic.Pointer[func(Message) bool]
}

// StartCallProxy runs a proxy in front of the members' endpoints until the cluster closes.
func (c *Cluster) StartCallProxy(members ...*Member) (*CallProxy, error) {
	if len(members) == 0 {
		return nil, errors.New("start a call proxy: no member given")
	}
	var at port
	if err := c.claimPorts(&at); err != nil {
		return nil, err
	}
	p := &CallProxy{Endpoint: "http://" + at.addr()}
	for _, m := range members {
		conn, err := grpc.NewClient("passthrough:///"+strings.TrimPrefix(m.Endpoint(), "http://"), reconnectQuickly(),
			grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
		if err != nil {
			return nil, err
		}
		c.onClose(func() { conn.Close() })
		p.backends = append(p.backends, conn)
	}
	listener, err := net.Listen("tcp4", at.addr())
	if err != nil {
		return nil, err
	}
	server := grpc.NewServer(grpc.UnknownServiceHandler(p.forward), grpc.WaitForHandlers(true))
	go server.Serve(listener) //nolint:errcheck // it ends when the server stops
	c.onClose(server.Stop)
	return p, nil
}

// Hold keeps back each later message for which held is true, until its caller gives up. Nil holds none.
func (p *CallProxy) Hold(held func(Message) bool) { p.holds.Store(&held) }

func (p *CallProxy) forward(_ any, down grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(down)
	md, _ := metadata.FromIncomingContext(down.Context())
	ctx, cancel := context.WithCancel(metadata.NewOutgoingContext(down.Context(), md))
	defer cancel()
	backend := p.backends[p.turn.Add(1)%uint64(len(p.backends))]
	up, err := backend.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err != nil {
		return err
	}
	go func() { // it ends with the handler
		if p.pass(ctx, Message{Method: method}, down.RecvMsg, up.SendMsg) == io.EOF {
			_ = up.CloseSend()
		}
	}()
	if err := p.pass(ctx, Message{Method: method, Reply: true}, up.RecvMsg, down.SendMsg); err != io.EOF {
		return err
	}
	return nil
}

func (p *CallProxy) pass(ctx context.Context, m Message, receive, send func(any) error) error {
	for {
		opaque := &emptypb.Empty{} // it keeps all fields as unknown ones
		if err := receive(opaque); err != nil {
			return err
		}
		m.Data = opaque.ProtoReflect().GetUnknown()
		if held := p.holds.Load(); held != nil && *held != nil && (*held)(m) {
			<-ctx.Done()
			return ctx.Err()
		}
		if err := send(opaque); err != nil {
			return err
		}
	}
}
