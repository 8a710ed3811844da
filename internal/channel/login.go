package channel

import (
	"context"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/outrigger/outrigger/internal/rpc"
)

// Credentials is retry.Credentials.
type Credentials interface {
	Token() string
	Refresh(ctx context.Context, refused string) error
}

type withoutLoginKey struct{}

// WithoutLogin returns a context whose calls are made on another's behalf: they carry the
// token in its metadata or none, never the client's own.
func WithoutLogin(ctx context.Context) context.Context {
	return context.WithValue(ctx, withoutLoginKey{}, true)
}

// Token returns the client's own auth token if the call is to carry it, or else "".
func (c *Channel) Token(ctx context.Context) string {
	if c.credentials == nil {
		return ""
	}
	token := c.credentials.Token() // even unused, since traffic is what prompts a login for the probes' sake
	if IsWithoutLogin(ctx) {
		return ""
	}
	return token
}

// Refusals is the state of one call or stream whose token has been refused.
type Refusals struct {
	count int
	// doubted is the last token for which a second opinion was sought.
	doubted string
}

// Renewed reports whether a login has been tried. That can give the same token again.
func (r *Refusals) Renewed() bool { return r.count > 0 }

// pacer is implemented by credentials that want logins to stay few.
type pacer interface {
	// TooSoon is told of a refusal, and reports whether one member's word is not enough for a login.
	TooSoon() bool
}

// blockFinder is implemented by credentials that learn when etcd holds the requests that have a token.
type blockFinder interface {
	WhenBlocked(token string, f func()) (stop func() bool)
}

// WhenBlocked is like [context.AfterFunc], for the finding that etcd holds requests with the client's token.
func (c *Channel) WhenBlocked(token string, f func()) (stop func() bool) {
	if finder, ok := c.credentials.(blockFinder); ok && token != "" {
		return finder.WhenBlocked(token, f)
	}
	return func() bool { return true }
}

// LogIn deals with an error whose action is [rpc.LogIn]. It returns no error if the request is
// worth sending again, and then whether that should go to another member.
func (c *Channel) LogIn(ctx context.Context, state *Refusals, refused string, cause error) (elsewhere bool, err error) {
	// A new token can outrun a member that lags, or lose to a further auth change.
	const maxRefusals = 6
	if p, ok := c.credentials.(pacer); ok && refused != state.doubted && refused == c.Token(ctx) {
		if p.TooSoon() && len(c.Pool.View().Healthy()) > 1 {
			state.doubted = refused
			return true, nil
		}
	}
	state.count++
	switch {
	case state.count > maxRefusals:
		return false, cause
	case c.logsIn(ctx):
		if err := c.Backoff(ctx, state.count-1); err != nil {
			return false, err
		}
		return false, c.credentials.Refresh(ctx, refused)
	case c.fixedToken(ctx) == "" && rpc.Is(cause, rpctypes.ErrGRPCAuthOldRevision):
		return false, c.Backoff(ctx, state.count) // a client certificate is checked afresh with each request
	}
	return false, cause
}

// fixedToken returns the token of a call that does not carry the client's login, or "".
func (c *Channel) fixedToken(ctx context.Context) string {
	if token := c.Pool.FixedToken(); token != "" {
		return token
	}
	md, _ := metadata.FromOutgoingContext(ctx)
	return rpc.TokenIn(md)
}

// NoteReadable reports a key that a call was allowed to read, in case that probes need one.
func (c *Channel) NoteReadable(ctx context.Context, key []byte) {
	if c.Pool.Cluster.WantsKey() && !IsWithoutLogin(ctx) {
		c.Pool.Cluster.Readable(key)
	}
}

// IsWithoutLogin reports whether ctx comes from [WithoutLogin].
func IsWithoutLogin(ctx context.Context) bool { return ctx.Value(withoutLoginKey{}) != nil }

func (c *Channel) logsIn(ctx context.Context) bool {
	return c.credentials != nil && !IsWithoutLogin(ctx)
}
