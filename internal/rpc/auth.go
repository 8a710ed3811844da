package rpc

import (
	"strconv"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
)

// ProbeKey is the key that probes read. It need not exist, and the client needs no permission on it.
const ProbeKey = "outrigger-probe"

// CutSimpleToken reports whether a token is of etcd's simple kind, and returns it without its
// Raft index. Each member keeps such a token only while it sees it used, and holds a request
// until it has applied the index. A token that has none is refused at once.
func CutSimpleToken(token string) (withoutIndex string, simple bool) {
	withoutIndex, index, _ := strings.Cut(token, ".")
	_, err := strconv.ParseUint(index, 10, 64)
	return withoutIndex, err == nil
}

// TokenIn returns the token that etcd would take from a request's headers, or "".
func TokenIn(md metadata.MD) string {
	for _, key := range []string{rpctypes.TokenFieldNameGRPC, rpctypes.TokenFieldNameSwagger} {
		if values := md[key]; len(values) > 0 {
			return strings.TrimPrefix(values[0], "Bearer ")
		}
	}
	return ""
}

// RefusesToken reports whether err asks for a login.
func RefusesToken(err error) bool { return err != nil && RuleFor(err).Action == LogIn }
