package client

import (
	"context"
	"fmt"
	"net"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"google.golang.org/grpc/credentials"
)

// WithTLSFiles uses TLS with PEM files that are read afresh for each connection, so
// that certificates and the CA can be rotated without a restart. Leave certFile and
// keyFile empty for no client certificate, and caFile for the system's roots. It
// takes the place of Config.TLS.
func WithTLSFiles(certFile, keyFile, caFile string) Option {
	return func(s *settings) error {
		files := fileCredentials{info: transport.TLSInfo{CertFile: certFile, KeyFile: keyFile, TrustedCAFile: caFile}}
		var err error
		files.TransportCredentials, err = files.load()
		s.tls = files
		return err
	}
}

// fileCredentials embeds the credentials first loaded for all but the handshake.
type fileCredentials struct {
	credentials.TransportCredentials
	info transport.TLSInfo
}

func (f fileCredentials) load() (credentials.TransportCredentials, error) {
	cfg, err := f.info.ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("reading the TLS files: %w", err)
	}
	return credentials.NewTLS(cfg), nil
}

func (f fileCredentials) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	fresh, err := f.load()
	if err != nil {
		return nil, nil, err
	}
	return fresh.ClientHandshake(ctx, authority, conn)
}

func (f fileCredentials) Clone() credentials.TransportCredentials { return f }
