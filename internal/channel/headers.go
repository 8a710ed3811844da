package channel

import (
	"context"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/grpc/metadata"
)

// headers is the metadata for one token, made once. gRPC only reads it.
type headers struct {
	token           string
	plain, toLeader metadata.MD
}

func newHeaders(token string) *headers {
	h := &headers{token: token, plain: metadata.Pairs(rpctypes.MetadataClientAPIVersionKey, version.APIVersion)}
	if token != "" {
		h.plain.Set(rpctypes.TokenFieldNameGRPC, token)
	}
	h.toLeader = metadata.Join(h.plain, metadata.Pairs(rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader))
	return h
}

// Outgoing adds the headers that etcd expects of a client, unless the caller has set them. As in
// clientv3, the client's token goes ahead of any in the context, and etcd reads only the first.
func (c *Channel) Outgoing(ctx context.Context, token string, requireLeader bool) context.Context {
	h := c.headers.Load()
	if h == nil || h.token != token {
		h = newHeaders(token)
		c.headers.Store(h)
	}
	md := h.plain
	if requireLeader {
		md = h.toLeader
	}
	if own, ok := metadata.FromOutgoingContext(ctx); ok { // a copy
		for key, values := range md {
			if len(own[key]) == 0 || key == rpctypes.TokenFieldNameGRPC {
				own[key] = slices.Concat(values, own[key])
			}
		}
		md = own
	}
	return metadata.NewOutgoingContext(ctx, md)
}
