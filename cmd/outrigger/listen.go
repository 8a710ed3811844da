package main

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"

	"github.com/spf13/pflag"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	"google.golang.org/grpc/credentials"
)

// listenFlags say where the proxy's callers connect.
type listenFlags struct {
	address string
	tls     transport.TLSInfo
	// trustLocal lets any local process act under the proxy's certificate.
	trustLocal bool
}

func (l *listenFlags) register(f *pflag.FlagSet) {
	f.StringVar(&l.address, "listen-addr", "127.0.0.1:23790", "host:port, or unix:PATH")
	f.StringVar(&l.tls.CertFile, "cert-file", "", "the proxy's own certificate")
	f.StringVar(&l.tls.KeyFile, "key-file", "", "key of the proxy's certificate")
	f.StringVar(&l.tls.TrustedCAFile, "trusted-ca-file", "", "CA bundle that must have signed each caller's certificate")
	f.BoolVar(&l.trustLocal, "trust-local-processes", false, "let every process on this host act under --cert")
}

type listener struct {
	net.Listener
	// url is empty if the listener is on all addresses.
	url         string
	credentials credentials.TransportCredentials
}

var errLendsCertificate = errors.New("every local process could act under --cert: listen on a socket (--listen-addr unix:PATH), " +
	"demand callers' certificates (--trusted-ca-file), or give --trust-local-processes")

// listen refuses to let strangers act under the proxy's identity: the network at large, and
// other local users too if the proxy shows etcd a certificate.
func (l *listenFlags) listen(hasCertificate bool) (result listener, err error) {
	var secure string
	if l.tls.CertFile+l.tls.KeyFile+l.tls.TrustedCAFile != "" {
		l.tls.ClientCertAuth = l.tls.TrustedCAFile != ""
		if result.credentials, err = serverCredentials(l.tls); err != nil {
			return result, fmt.Errorf("the proxy's TLS files: %w", err)
		}
		secure = "s"
	}
	private := hasCertificate && !l.tls.ClientCertAuth && !l.trustLocal
	address := strings.TrimRight(strings.TrimSpace(l.address), "/")
	scheme, rest, _ := strings.Cut(address, ":")
	scheme = strings.ToLower(scheme)
	if secure == "" && (scheme == "https" || scheme == "unixs") {
		return result, fmt.Errorf("--listen-addr: %s needs --cert-file and --key-file", scheme)
	}
	switch scheme {
	case "unix", "unixs":
		path := strings.TrimPrefix(rest, "//")
		if path == "" { // Linux would choose an abstract socket, which has no permissions
			return result, errors.New("--listen-addr: the socket needs a path")
		}
		if private && strings.HasPrefix(path, "@") { // an abstract socket
			return result, errLendsCertificate
		}
		result.url = "unix" + secure + "://" + path
		result.Listener, err = listenUnix(path, private)
		return result, err
	case "http", "https":
		address = strings.TrimPrefix(rest, "//")
	}
	tcp, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return result, fmt.Errorf("--listen-addr: %w", err)
	}
	if !tcp.IP.IsLoopback() && !l.tls.ClientCertAuth {
		return result, errors.New("to listen beyond loopback, give --cert-file, --key-file and --trusted-ca-file: callers act under the proxy's identity")
	}
	if private {
		return result, errLendsCertificate
	}
	if result.Listener, err = net.Listen("tcp", tcp.String()); err == nil && tcp.IP != nil && !tcp.IP.IsUnspecified() {
		result.url = "http" + secure + "://" + result.Addr().String()
	}
	return result, err
}

// listenUnix replaces the socket that a killed proxy has left, and nothing else.
func listenUnix(path string, private bool) (net.Listener, error) {
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == os.ModeSocket {
		if conn, err := net.Dial("unix", path); err == nil {
			conn.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(path) // Listen reports it if this fails
		}
	}
	if private {
		return listenPrivately(path)
	}
	return net.Listen("unix", path)
}

// serverCredentials reads the files afresh for each connection, so that a CA which is
// taken out of the bundle is refused from then on.
func serverCredentials(files transport.TLSInfo) (credentials.TransportCredentials, error) {
	load := func(*tls.ClientHelloInfo) (*tls.Config, error) {
		cfg, err := files.ServerConfig()
		if err != nil {
			return nil, err
		}
		if cfg.ClientCAs != nil && cfg.ClientCAs.Equal(x509.NewCertPool()) {
			return nil, fmt.Errorf("%s holds no certificate", files.TrustedCAFile)
		}
		cfg.SessionTicketsDisabled = true // a ticket would outlive its CA
		return cfg, nil
	}
	_, err := load(nil)
	return credentials.NewTLS(&tls.Config{GetConfigForClient: load}), err
}
