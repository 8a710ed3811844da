package client

import (
	"context"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/keepalive"
	"github.com/outrigger/outrigger/retry"
)

// wiring is what one Config's interceptors share. It serves every connection
// dialed with that Config, among them the short-lived ones behind Status and Defragment.
type wiring struct {
	settings           settings
	username, password string
	sessions           balancer.PerConn[*session]

	// mu guards logins.
	mu sync.Mutex
	// logins holds one login per client. All connections of a client have the same target.
	logins map[string]*login
}

type wiringKey struct{}

// session is the state of one connection.
type session struct {
	pool    *balancer.Pool
	caller  *retry.Caller
	streams *keepalive.Streams
	// login is nil without a user name and password.
	login *login
}

func newWiring(s settings, username, password string) *wiring {
	s.retry.Observer = observerFor(s.hooks)
	w := &wiring{settings: s, username: username, password: password, logins: map[string]*login{}}
	w.sessions.Binding = balancer.Bind(s.balancer)
	w.sessions.New = w.newSession
	return w
}

func (w *wiring) newSession(cc *grpc.ClientConn, pool *balancer.Pool) *session {
	s := &session{pool: pool}
	cfg := w.settings.retry
	for _, h := range w.settings.hooks {
		if h.StateChanged != nil {
			go followState(h.StateChanged, pool)
		}
	}
	if w.username != "" && w.password != "" {
		s.login = w.loginFor(cc, pool)
		cfg.Credentials = s.login
	}
	s.caller = retry.NewCaller(cc, pool, cfg)
	s.streams = keepalive.NewStreams(cc, s.caller, w.settings.streams)
	return s
}

// loginFor gives a client's later connections the login of its first, which can
// reach a quorum where a connection to one member may not.
func (w *wiring) loginFor(cc *grpc.ClientConn, pool *balancer.Pool) *login {
	w.mu.Lock()
	l, ok := w.logins[cc.Target()]
	if !ok {
		l = newLogin(cc, pool, w.username, w.password)
		w.logins[cc.Target()] = l
	}
	w.mu.Unlock()
	if !ok {
		pool.OnClose(func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			delete(w.logins, cc.Target())
		})
	}
	return l
}

// find returns the session of cc from outside an interceptor.
func (w *wiring) find(ctx context.Context, cc *grpc.ClientConn) (*session, error) {
	return w.sessions.Find(ctx, cc, func(ctx context.Context) error {
		return cc.Invoke(ctx, balancer.FindMethod, &emptypb.Empty{}, &emptypb.Empty{})
	})
}

func (w *wiring) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if method == balancer.FindMethod {
		return invoker(ctx, method, req, reply, cc)
	}
	s, err := w.sessions.Unary(ctx, cc, invoker)
	if err != nil {
		return err
	}
	err = s.caller.Invoke(ctx, method, req, reply, invoker, opts...)
	if method == pb.Auth_Authenticate_FullMethodName && s.login != nil {
		s.login.adoptFirst(reply)
	}
	if list, ok := reply.(*pb.MemberListResponse); ok && err == nil {
		s.pool.NoteMembers(list.GetMembers())
	}
	return err
}

func (w *wiring) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	s, err := w.sessions.Stream(ctx, cc, streamer)
	if err != nil {
		return nil, err
	}
	return s.streams.Open(ctx, desc, method, streamer, opts...)
}
