package client

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/outrigger/outrigger/internal/pool"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
)

// login keeps one client's auth token, and renews it once however many calls ask.
type login struct {
	auth pb.AuthClient
	pool *pool.Pool

	token atomic.Pointer[string]
	// adopted is set once clientv3's own login, during its New, has been seen.
	adopted atomic.Bool

	// mu guards the fields below.
	mu          sync.Mutex
	credentials func() (username, password string)
	refreshing  *refresh
}

// refresh is one Authenticate call. err is set before done is closed.
type refresh struct {
	done chan struct{}
	err  error
}

func newLogin(cc *grpc.ClientConn, p *pool.Pool, username, password string) *login {
	l := &login{auth: pb.NewAuthClient(cc), pool: p, credentials: func() (string, string) { return username, password }}
	l.token.Store(new(string))
	return l
}

// follow reads the credentials from cli's public fields from now on, as clientv3 does.
func (l *login) follow(cli *clientv3.Client) {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.credentials = func() (string, string) { return cli.Username, cli.Password }
}

// adoptFirst takes the token out of the reply to clientv3's own login. Left there, it
// would be sent with every request for good, ahead of any newer one.
func (l *login) adoptFirst(reply any) {
	if resp, ok := reply.(*pb.AuthenticateResponse); ok && !l.adopted.Swap(true) {
		l.store(resp.GetToken())
		resp.Token = ""
	}
}

func (l *login) store(token string) {
	l.token.Store(&token)
	l.pool.SetToken(token)
}

// Token implements retry.Credentials.
func (l *login) Token() string { return *l.token.Load() }

// Refresh implements retry.Credentials. The login runs on the connection's context,
// so that one impatient caller cannot fail it for the others.
func (l *login) Refresh(ctx context.Context, refused string) error {
	l.mu.Lock()
	if l.Token() != refused {
		l.mu.Unlock()
		return nil
	}
	r := l.refreshing
	if r == nil {
		r = &refresh{done: make(chan struct{})}
		username, password := l.credentials()
		if !l.pool.Go(func() { l.authenticate(r, username, password) }) {
			l.mu.Unlock()
			return nil // the repeat finds the connection closed
		}
		l.refreshing = r
	}
	l.mu.Unlock()
	select {
	case <-r.done:
		return r.err
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

func (l *login) authenticate(r *refresh, username, password string) {
	resp, err := l.auth.Authenticate(l.pool.Context(), &pb.AuthenticateRequest{Name: username, Password: password})
	if err == nil || errors.Is(rpctypes.Error(err), rpctypes.ErrAuthNotEnabled) {
		l.store(resp.GetToken())
	} else {
		r.err = err
	}
	l.mu.Lock()
	l.refreshing = nil
	l.mu.Unlock()
	close(r.done)
}
