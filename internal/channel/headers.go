package channel

import (
	"context"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/grpc/metadata"
)

// headers is the metadata for one token, made once. gRPC only reads it.
type headers struct {
	token           string
	plain, toLeader metadata.MD
}

// Outgoing adds the headers that etcd expects of a client, unless the caller has set them.
func (c *Channel) Outgoing(ctx context.Context, token string, requireLeader bool) context.Context {
	h := c.headers.Load()
	if h == nil || h.token != token {
		h = &headers{token: token, plain: metadata.Pairs(rpctypes.MetadataClientAPIVersionKey, version.APIVersion)}
		if token != "" {
			h.plain.Set(rpctypes.TokenFieldNameGRPC, token)
		}
		h.toLeader = metadata.Join(h.plain, metadata.Pairs(rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader))
		c.headers.Store(h)
	}
	md := h.plain
	if requireLeader {
		md = h.toLeader
	}
	if own, ok := metadata.FromOutgoingContext(ctx); ok { // a copy
		for key, values := range md {
			if len(own[key]) == 0 {
				own[key] = values
			}
		}
		md = own
	}
	return metadata.NewOutgoingContext(ctx, md)
}
