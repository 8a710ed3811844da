// Package endpoint reads etcd endpoint strings: every form that clientv3 takes, and srv://DOMAIN
// or srv://DOMAIN/NAME.
package endpoint

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// Security is what an endpoint's scheme says about TLS.
type Security uint8

const (
	// Configured endpoints (no scheme, or unix) use TLS if the client has a TLS configuration.
	Configured Security = iota
	// Plaintext endpoints (http) never use TLS.
	Plaintext
	// TLS endpoints (https, unixs) always use it.
	TLS
)

// Endpoint is one place to connect to.
type Endpoint struct {
	// URL is the entry in its clean form, which clientv3 reads the same way.
	URL string
	// Address is what the dialer receives. It identifies the endpoint.
	Address string
	// ServerName is the name that TLS verifies, and the HTTP/2 authority.
	ServerName string
	// Security says whether the scheme demands TLS or rules it out.
	Security Security
}

// NeedsDialer reports whether the address is a bare name with no port, which
// only a custom dialer can reach.
func (e Endpoint) NeedsDialer() bool {
	return !strings.Contains(e.Address, ":")
}

// Allows reports whether the scheme agrees with a connection that does or does not use TLS.
func (e Endpoint) Allows(tls bool) bool {
	return e.Security == Configured || tls == (e.Security == TLS)
}

const srvPrefix = "srv://"

// IsSRV reports whether the endpoint stands for the SRV records of a domain.
func (e Endpoint) IsSRV() bool { return strings.HasPrefix(e.Address, srvPrefix) }

// Parse reads a list of endpoints. It ignores surrounding spaces, empty entries,
// duplicates, a trailing slash and the letter case of schemes, and splits entries
// at commas. The error names every entry that is unusable; the others are
// returned all the same.
func Parse(entries ...string) ([]Endpoint, error) {
	var endpoints []Endpoint
	var errs []error
	for _, list := range entries {
		for entry := range strings.SplitSeq(list, ",") {
			entry = strings.TrimSpace(entry)
			if entry == "" {
				continue
			}
			e, err := parseEntry(entry)
			if err != nil {
				errs = append(errs, fmt.Errorf("endpoint %q: %w", withoutPassword(entry), err))
			} else if !slices.ContainsFunc(endpoints, e.sameAs) {
				endpoints = append(endpoints, e)
			}
		}
	}
	return endpoints, errors.Join(errs...)
}

// SRV returns the domain of such an endpoint, and the name of its service if it has one.
func (e Endpoint) SRV() (domain, name string) {
	domain, name, _ = strings.Cut(strings.TrimPrefix(e.Address, srvPrefix), "/")
	return domain, name
}

func (e Endpoint) sameAs(other Endpoint) bool {
	if strings.HasPrefix(e.Address, "unix:") {
		return e.Address == other.Address
	}
	return strings.EqualFold(e.Address, other.Address)
}

func parseEntry(entry string) (Endpoint, error) {
	if strings.ContainsFunc(entry, unicode.IsControl) {
		return Endpoint{}, errors.New("contains a control character")
	}
	scheme, rest, _ := strings.Cut(entry, ":")
	scheme = strings.ToLower(scheme)
	switch {
	case scheme == "unix":
		return parseSocket(scheme, rest, Configured)
	case scheme == "unixs":
		return parseSocket(scheme, rest, TLS)
	case !strings.HasPrefix(rest, "//"):
		return parseHost("", strings.TrimRight(entry, "/"), Configured)
	case scheme == "http":
		return parseURL(entry, Plaintext)
	case scheme == "https":
		return parseURL(entry, TLS)
	case scheme == "srv":
		return parseSRV(strings.Trim(rest, "/"))
	}
	return Endpoint{}, fmt.Errorf("unknown scheme %q: use http, https, unix, unixs or srv", scheme)
}

func parseSocket(scheme, rest string, security Security) (Endpoint, error) {
	rest = strings.TrimRight(rest, "/")
	file := strings.TrimPrefix(rest, "//")
	if file == "" {
		return Endpoint{}, errors.New("missing socket path")
	}
	address := "unix:" + file
	if path.IsAbs(file) {
		address = "unix://" + file
	}
	return Endpoint{URL: scheme + ":" + rest, Address: address, ServerName: path.Base(file), Security: security}, nil
}

// parseSRV makes the domain the TLS name. Trusting a target's own name would let
// forged DNS choose the server.
func parseSRV(rest string) (Endpoint, error) {
	domain, name, _ := strings.Cut(rest, "/")
	if domain == "" || strings.ContainsAny(domain+name, ` /@:?#%`) {
		return Endpoint{}, errors.New("want srv://DOMAIN or srv://DOMAIN/NAME")
	}
	return Endpoint{URL: srvPrefix + rest, Address: srvPrefix + rest, ServerName: strings.TrimSuffix(domain, ".")}, nil
}

func parseURL(entry string, security Security) (Endpoint, error) {
	u, err := url.Parse(entry)
	if err != nil {
		if strings.Contains(entry, "@") {
			return Endpoint{}, errors.New("malformed URL") // the parser's text could quote a password
		}
		return Endpoint{}, errors.Unwrap(err)
	}
	return parseHost(u.Scheme+"://", u.Host, security)
}

func parseHost(prefix, address string, security Security) (Endpoint, error) {
	e := Endpoint{URL: prefix + address, Address: address, ServerName: address, Security: security}
	if prefix != "" {
		e.URL = strings.ReplaceAll(e.URL, "%", "%25") // an IPv6 zone
	}
	if address == "" {
		return Endpoint{}, errors.New("missing host")
	}
	if i := strings.IndexAny(address, ` /@"';`); i >= 0 {
		return Endpoint{}, fmt.Errorf("unexpected %q in the address", address[i])
	}
	if e.NeedsDialer() {
		return e, nil
	}
	_, port, err := net.SplitHostPort(address)
	if err != nil {
		return Endpoint{}, errors.New("want host:port, with brackets around an IPv6 address")
	}
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
		return Endpoint{}, fmt.Errorf("port %q is not a number from 1 to 65535", port)
	}
	return e, nil
}

func withoutPassword(entry string) string {
	user, host, found := strings.CutLast(entry, "@")
	if !found {
		return entry
	}
	if scheme, _, ok := strings.Cut(user, "://"); ok {
		return scheme + "://…@" + host
	}
	return "…@" + host
}
