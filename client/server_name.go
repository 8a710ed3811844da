package client

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"

	"google.golang.org/grpc/credentials"
)

// namedCredentials accept a certificate for tls.Config.ServerName, which clientv3 ignores. One
// for the endpoint's own host, which is all that clientv3 accepts, stays good.
type namedCredentials struct {
	credentials.TransportCredentials
	cfg *tls.Config
}

func acceptingServerName(cfg *tls.Config) credentials.TransportCredentials {
	return namedCredentials{credentials.NewTLS(cfg), cfg.Clone()}
}

func (n namedCredentials) Clone() credentials.TransportCredentials { return n }

func (n namedCredentials) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	host, _, err := net.SplitHostPort(authority)
	if err != nil {
		host = authority
	}
	if net.ParseIP(host) != nil {
		authority = n.cfg.ServerName // an address cannot be sent as the server's name
	}
	// crypto/tls checks one name only, so verify takes its place.
	cfg := n.cfg.Clone()
	cfg.InsecureSkipVerify, cfg.VerifyPeerCertificate = true, nil
	cfg.VerifyConnection = func(state tls.ConnectionState) error { return n.verify(state, host) }
	return credentials.NewTLS(cfg).ClientHandshake(ctx, authority, conn)
}

// verify does what crypto/tls would, the user's own checks included.
func (n namedCredentials) verify(state tls.ConnectionState, host string) (err error) {
	leaf := state.PeerCertificates[0]
	opts := x509.VerifyOptions{Roots: n.cfg.RootCAs, DNSName: n.cfg.ServerName, Intermediates: x509.NewCertPool()}
	if leaf.VerifyHostname(host) == nil {
		opts.DNSName = host
	}
	if n.cfg.Time != nil {
		opts.CurrentTime = n.cfg.Time()
	}
	raw := [][]byte{leaf.Raw}
	for _, cert := range state.PeerCertificates[1:] {
		opts.Intermediates.AddCert(cert)
		raw = append(raw, cert.Raw)
	}
	if state.VerifiedChains, err = leaf.Verify(opts); err != nil {
		return &tls.CertificateVerificationError{UnverifiedCertificates: state.PeerCertificates, Err: err}
	}
	if n.cfg.VerifyPeerCertificate != nil {
		err = n.cfg.VerifyPeerCertificate(raw, state.VerifiedChains)
	}
	if err == nil && n.cfg.VerifyConnection != nil {
		err = n.cfg.VerifyConnection(state)
	}
	return err
}
