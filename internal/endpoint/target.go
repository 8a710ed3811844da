package endpoint

import (
	"errors"
	"net"
	"time"

	"google.golang.org/grpc/credentials"
)

// ErrResolving is the [Target.Err] of an entry whose first lookup is under way.
var ErrResolving = errors.New("looking up the name")

// Lookup says how endpoints become targets. The zero value is usable.
type Lookup struct {
	// DNS answers the lookups. The default is the system's resolver.
	DNS *net.Resolver
	// Refresh is about how often names are looked up again. The default is 30 s.
	Refresh time.Duration
	// TLS is whether the connection uses it, which decides the SRV service.
	TLS bool
	// KeepNames leaves host names as they are given, as a custom dialer expects.
	KeepNames bool
}

// Target is one place to keep a connection to.
type Target struct {
	// Address is what the dialer receives, and ServerName what TLS verifies.
	Address, ServerName string
	// Source is the Address of the [Endpoint] that led here.
	Source string
	// Err, if set, is why there is nothing to dial yet. Address is then the entry's.
	Err error
}

// Target returns the target at an address that e has led to.
func (e Endpoint) Target(address string) Target {
	return Target{Address: address, ServerName: e.ServerName, Source: e.Address}
}

// UsesTLS reports whether a connection with the given credentials is secured.
func UsesTLS(creds credentials.TransportCredentials) bool {
	return creds != nil && creds.Info().SecurityProtocol != "insecure"
}
