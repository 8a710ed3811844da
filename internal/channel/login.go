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

// Token returns the auth token to send now, or "".
func (c *Channel) Token(ctx context.Context) string {
	if !c.logsIn(ctx) {
		return ""
	}
	return c.credentials.Token()
}

// LogIn deals with an error whose action is [rpc.LogIn], after the given number of
// such errors in a row. It returns nil if the request is worth sending again.
func (c *Channel) LogIn(ctx context.Context, refused string, cause error, refusals int) error {
	// A new token can outrun a member that lags, or lose to a further auth change.
	const maxRefusals = 6
	md, _ := metadata.FromOutgoingContext(ctx)
	ownToken := len(md[rpctypes.TokenFieldNameGRPC])+len(md[rpctypes.TokenFieldNameSwagger]) > 0
	if ownToken || refusals > maxRefusals {
		return cause
	}
	if !c.logsIn(ctx) {
		// A client certificate is checked afresh with each request.
		if rpc.Is(cause, rpctypes.ErrGRPCAuthOldRevision) {
			return c.Backoff(ctx, refusals)
		}
		return cause
	}
	if err := c.Backoff(ctx, refusals-1); err != nil {
		return err
	}
	return c.credentials.Refresh(ctx, refused)
}

// IsWithoutLogin reports whether ctx comes from [WithoutLogin].
func IsWithoutLogin(ctx context.Context) bool { return ctx.Value(withoutLoginKey{}) != nil }

func (c *Channel) logsIn(ctx context.Context) bool {
	return c.credentials != nil && !IsWithoutLogin(ctx)
}
