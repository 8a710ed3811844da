package etcdtest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"
)

const (
	caName = "ca"
	// CertUser is the common name of the certificate in [Cluster.ClientTLS].
	// With auth on, etcd takes it as the user of a call that has no token.
	CertUser = "client"
	// Domain is a DNS name that every member's certificate holds.
	Domain = "etcd.test"
)

// An authority is a throwaway CA that keeps what it issues in a directory.
type authority struct {
	dir    string
	root   tls.Certificate
	client tls.Certificate
	admin  tls.Certificate
}

func newAuthority(dir string) (a *authority, err error) {
	a = &authority{dir: dir}
	if a.root, err = a.issue(caName); err != nil {
		return nil, err
	}
	if a.admin, err = a.issue(RootUser); err != nil {
		return nil, err
	}
	a.client, err = a.issue(CertUser)
	return a, err
}

func (a *authority) certFile(name string) string { return filepath.Join(a.dir, name+".crt") }
func (a *authority) keyFile(name string) string  { return filepath.Join(a.dir, name+".key") }

// issue writes a certificate and its key. The first one issued is the root.
func (a *authority) issue(name string, hosts ...string) (tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return tls.Certificate{}, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: name},
		NotBefore: time.Now().Add(-time.Hour),
		NotAfter:  time.Now().AddDate(0, 1, 0),
		KeyUsage:  x509.KeyUsageDigitalSignature,
		// etcd also dials itself with its server certificate.
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		DNSNames:    hosts,
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	parent, signer := a.root.Leaf, a.root.PrivateKey
	if parent == nil {
		template.IsCA, template.BasicConstraintsValid = true, true
		template.KeyUsage |= x509.KeyUsageCertSign
		parent, signer = template, key
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	if err != nil {
		return tls.Certificate{}, err
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return tls.Certificate{}, err
	}
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})
	keyPEM := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})
	if err := errors.Join(os.WriteFile(a.certFile(name), certPEM, 0o600), os.WriteFile(a.keyFile(name), keyPEM, 0o600)); err != nil {
		return tls.Certificate{}, err
	}
	return tls.X509KeyPair(certPEM, keyPEM)
}

// ClientTLS returns a fresh configuration that trusts the members, or nil if
// the cluster has no TLS. Under ClientCertAuth it holds a client certificate.
func (c *Cluster) ClientTLS() *tls.Config {
	if c.ca == nil {
		return nil
	}
	cfg := &tls.Config{RootCAs: x509.NewCertPool()}
	cfg.RootCAs.AddCert(c.ca.root.Leaf)
	if c.cfg.ClientCertAuth {
		cfg.Certificates = []tls.Certificate{c.ca.client}
	}
	return cfg
}

// adminTLS names root, because a client that shows a certificate is never told
// to log in: it is taken for the certificate's user.
func (c *Cluster) adminTLS() *tls.Config {
	cfg := c.ClientTLS()
	if c.cfg.ClientCertAuth {
		cfg.Certificates = []tls.Certificate{c.ca.admin}
	}
	return cfg
}

// ServerName is a DNS name that only this member's certificate holds. Nothing
// resolves it. Every certificate is also valid for 127.0.0.1 and localhost.
func (m *Member) ServerName() string { return m.Name + "." + Domain }

func (m *Member) certify() error {
	_, err := m.cluster.ca.issue(m.Name, m.ServerName(), Domain, "localhost")
	return err
}

// ClientFiles returns the paths of the client's certificate, its key, and the CA's certificate.
// They are empty if the cluster has no TLS.
func (c *Cluster) ClientFiles() (cert, key, ca string) {
	if c.ca == nil {
		return "", "", ""
	}
	return c.ca.certFile(CertUser), c.ca.keyFile(CertUser), c.ca.certFile(caName)
}

// RotateCA overwrites every certificate file with one from a new CA, which members
// trust once restarted. The cluster's own connections keep the old one, so methods
// that ask a member anything no longer work.
func (c *Cluster) RotateCA() error {
	if c.ca == nil {
		return errors.New("rotate the CA: the cluster has no TLS")
	}
	fresh, err := newAuthority(c.ca.dir)
	if err != nil {
		return err
	}
	c.ca = fresh
	for _, m := range c.Members() {
		err = errors.Join(err, m.certify())
	}
	return err
}

func (m *Member) tlsFlags() []string {
	ca := m.cluster.ca
	if ca == nil {
		return nil
	}
	flags := []string{"--cert-file=" + ca.certFile(m.Name), "--key-file=" + ca.keyFile(m.Name)}
	if m.cluster.cfg.ClientCertAuth {
		flags = append(flags, "--client-cert-auth", "--trusted-ca-file="+ca.certFile(caName))
	}
	return flags
}
