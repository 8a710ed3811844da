package client

import (
	"context"
	"strings"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/keepalive"
	"github.com/outrigger/outrigger/retry"
)

// wiring is what one Config's interceptors share. It serves every client made from that Config.
type wiring struct {
	settings           settings
	username, password string
	binding            *pool.Binding
	connections        pool.PerChannel[*connection]

	// mu guards instances.
	mu        sync.Mutex
	instances map[string]*instance
}

type wiringKey struct{}

// instance is one client: its login, its hooks, and the interceptors that any program can put on a
// connection of its own. They serve the client's main connection, and the short-lived ones behind
// Status and Defragment.
type instance struct {
	unary  grpc.UnaryClientInterceptor
	stream grpc.StreamClientInterceptor
	// login is nil without a user name and password.
	login *login
}

// connection is one of an instance's gRPC channels.
type connection struct {
	*instance
	pool *pool.Pool
}

func newWiring(s settings, username, password string) *wiring {
	s.retry.Observer = observerFor(s.hooks)
	w := &wiring{settings: s, username: username, password: password, binding: pool.Bind(s.pool), instances: map[string]*instance{}}
	w.connections.New = w.newConnection
	return w
}

func (w *wiring) newConnection(cc *grpc.ClientConn, p *pool.Pool) *connection {
	for _, h := range w.settings.hooks {
		if h.StateChanged != nil {
			go followState(h.StateChanged, p)
		}
	}
	// clientv3's targets are etcd-endpoints://CLIENT/FIRST-ENDPOINT, of which only the last part can change.
	_, rest, _ := strings.Cut(cc.Target(), "://")
	id, _, _ := strings.Cut(rest, "/")
	w.mu.Lock()
	client, known := w.instances[id]
	if !known {
		client = w.newInstance(cc, p)
		w.instances[id] = client
	}
	w.mu.Unlock()
	if !known {
		p.OnClose(func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			delete(w.instances, id)
		})
	}
	return &connection{client, p}
}

// newInstance takes a client's first connection. If there is a login, that is the main one, which
// can reach a quorum where a connection to one member may not.
func (w *wiring) newInstance(cc *grpc.ClientConn, p *pool.Pool) *instance {
	client, cfg := &instance{}, w.settings.retry
	if w.username != "" && w.password != "" {
		client.login = newLogin(cc, p, w.username, w.password)
		cfg.Credentials = client.login
	}
	client.unary, client.stream = retry.UnaryClientInterceptor(cfg), keepalive.StreamClientInterceptor(cfg, w.settings.streams...)
	return client
}

// find returns the connection for cc from outside an interceptor.
func (w *wiring) find(ctx context.Context, cc *grpc.ClientConn) (*connection, error) {
	return w.connections.Find(ctx, cc, []grpc.CallOption{w.binding}, func(ctx context.Context) error {
		return cc.Invoke(ctx, pool.FindMethod, &emptypb.Empty{}, &emptypb.Empty{})
	})
}

func (w *wiring) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if method == pool.FindMethod {
		return invoker(ctx, method, req, reply, cc)
	}
	c, err := w.connections.Unary(ctx, cc, invoker, opts)
	if err != nil {
		return err
	}
	err = c.unary(ctx, method, req, reply, cc, invoker, opts...)
	if method == pb.Auth_Authenticate_FullMethodName && c.login != nil {
		c.login.adoptFirst(reply)
	}
	if list, ok := reply.(*pb.MemberListResponse); ok && err == nil {
		c.pool.NoteMembers(list.GetMembers())
	}
	return err
}

func (w *wiring) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	c, err := w.connections.Stream(ctx, cc, streamer, opts)
	if err != nil {
		return nil, err
	}
	return c.stream(ctx, desc, cc, method, streamer, opts...)
}
