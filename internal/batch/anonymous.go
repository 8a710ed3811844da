package batch

import (
	"context"
	"errors"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/internal/unary"
)

// anonymousContext is the context of a request that callers share. It has no values, and
// notes which it is asked for. Credentials that find no user in it may fall back on one with
// more rights, so a caller who would have given another answer must not take the reply.
type anonymousContext struct {
	context.Context

	mu   sync.Mutex
	keys []any
}

func (a *anonymousContext) Value(key any) any {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.keys = append(a.keys, key)
	return nil
}

func (a *anonymousContext) consulted() []any {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clip(a.keys)
}

func holdsAny(ctx context.Context, keys []any) bool {
	return slices.ContainsFunc(keys, func(key any) bool { return ctx.Value(key) != nil })
}

// errPersonal ends a batch that was not sent. Each caller then goes alone.
var errPersonal = errors.New("outrigger: a write may depend on its caller's context")

// mayWrite reports whether no caller's context holds a value that is looked for below. A write
// cannot be taken back as a reply can, so before the first batch a read finds out which those are.
func (b *batch) mayWrite(request *unary.Request, anonymous *anonymousContext) bool {
	l := b.lane
	if l.rehearsed.Load() == nil {
		read := &pb.RangeRequest{Key: []byte{0}, CountOnly: true, Serializable: true}
		err := l.next.Send(request.Aside(pb.KV_Range_FullMethodName, read, &pb.RangeResponse{})).Err
		keys := anonymous.consulted()
		l.consulted.Store(&keys)
		if err != nil && status.Code(err) != codes.PermissionDenied {
			return false
		}
		l.rehearsed.Store(&keys)
	}
	// The batch is closed, so its members are final.
	return !slices.ContainsFunc(b.members, func(m *member) bool {
		return holdsAny(m.ctx, *l.rehearsed.Load()) || holdsAny(m.ctx, *l.consulted.Load())
	})
}
