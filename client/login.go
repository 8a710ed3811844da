package client

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
	"github.com/outrigger/outrigger/internal/wait"
)

// login keeps one client's auth token, and renews it once however many calls ask.
type login struct {
	auth pb.AuthClient
	pool *pool.Pool

	token atomic.Pointer[string]
	// adopted is set once clientv3's own login, during its New, has been seen.
	adopted atomic.Bool

	// stale is set once a member has refused a probe the token. The next call starts a login.
	stale atomic.Bool

	// mu guards the fields below, and orders changes of token.
	mu          sync.Mutex
	credentials func() (username, password string)
	refreshing  *refresh
	// last is when the last login ended, and pause how long one member's refusal is not enough
	// for another. inVain is whether that login failed, or its token was refused soon.
	last   time.Time
	pause  time.Duration
	inVain bool
	// blocked is the last token that etcd was found to hold. unblocked ends when the next is.
	blocked   string
	unblocked context.Context
	block     context.CancelFunc
}

// refresh is one Authenticate call. err is set before done is closed.
type refresh struct {
	done chan struct{}
	err  error
	// hurry ends the delay before the call.
	hurry context.CancelFunc
}

func newLogin(cc *grpc.ClientConn, p *pool.Pool, username, password string) *login {
	l := &login{auth: pb.NewAuthClient(cc), pool: p, credentials: func() (string, string) { return username, password }}
	l.token.Store(new(string))
	l.unblocked, l.block = context.WithCancel(context.Background())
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
		l.finish(resp.GetToken(), nil)
		resp.Token = ""
	}
}

// store runs under l.mu.
func (l *login) store(token string) {
	l.token.Store(&token)
	l.stale.Store(false)
	l.pool.SetToken(evidence.Token{
		Value:   token,
		Refused: func(streams bool) { l.probeRefused(token, streams) },
		Blocks:  func() { l.invalidate(token) },
	})
}

// Token implements retry.Credentials.
func (l *login) Token() string {
	token := l.token.Load()
	if l.stale.Load() && !l.TooSoon() {
		l.start(*token, 0)
	}
	return *token
}

// probeRefused renews the token so that probes can tell who leads, and are not counted as
// failures. A quiet client sends no more of them, and so does not log in.
func (l *login) probeRefused(token string, streams bool) {
	if *l.token.Load() != token {
		return
	}
	l.stale.Store(true)
	if !l.TooSoon() && streams {
		l.start(token, backoff.Within(timing.LoginSpread))
	}
}

// invalidate has etcd refuse a token that it would hold. With no token at all, a call
// could pass as the user of the client's certificate.
func (l *login) invalidate(token string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if *l.token.Load() == token {
		withoutIndex, _ := rpc.CutSimpleToken(token)
		l.pause = 0
		l.store(withoutIndex)
		l.block()
		l.blocked = token
		l.unblocked, l.block = context.WithCancel(context.Background())
	}
}

// WhenBlocked is like [context.AfterFunc], for the finding that etcd holds requests with the token.
func (l *login) WhenBlocked(token string, f func()) (stop func() bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if token == l.blocked {
		go f()
		return func() bool { return false }
	}
	return context.AfterFunc(l.unblocked, f)
}

// TooSoon keeps a member that refuses every token from causing a login for each.
func (l *login) TooSoon() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	age := time.Since(l.last)
	l.inVain = l.inVain || age < max(timing.FirstLoginPause, l.pause/4)
	return age < l.pause
}

// Refresh implements retry.Credentials. The login runs on the connection's context,
// so that one impatient caller cannot fail it for the others.
func (l *login) Refresh(ctx context.Context, refused string) error {
	r := l.start(refused, 0)
	if r == nil {
		return nil // the repeat has a newer token, or finds the connection closed
	}
	r.hurry()
	select {
	case <-r.done:
		return r.err
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

// start returns the login that replaces a token, or nil if none is needed or possible.
func (l *login) start(refused string, delay time.Duration) *refresh {
	l.mu.Lock()
	defer l.mu.Unlock()
	if *l.token.Load() != refused {
		return nil
	}
	if l.refreshing == nil {
		unhurried, hurry := context.WithCancel(l.pool.Context())
		r := &refresh{done: make(chan struct{}), hurry: hurry}
		username, password := l.credentials()
		req := &pb.AuthenticateRequest{Name: username, Password: password}
		started := l.pool.Go(func() {
			defer hurry()
			_ = wait.For(unhurried, delay) // Authenticate reports the end
			l.authenticate(r, req)
		})
		if started {
			l.refreshing = r
		}
	}
	return l.refreshing
}

func (l *login) authenticate(r *refresh, req *pb.AuthenticateRequest) {
	resp, err := l.auth.Authenticate(l.pool.Context(), req)
	if !rpc.Is(err, rpctypes.ErrGRPCAuthNotEnabled) {
		r.err = err
	}
	l.finish(resp.GetToken(), r.err)
	close(r.done)
}

func (l *login) finish(token string, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.inVain {
		l.pause = 0
	}
	l.refreshing, l.last, l.inVain = nil, time.Now(), err != nil
	l.pause = backoff.Next(l.pause, timing.FirstLoginPause, timing.MaxLoginPause)
	if err == nil {
		l.store(token)
	}
}
