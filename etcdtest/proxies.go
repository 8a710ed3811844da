package etcdtest

import (
	"context"
	"net"
	"slices"
	"strings"
)

// StartGateway runs "etcd gateway", a TCP proxy, in front of the endpoints
// until the cluster closes. It returns the gateway's URL.
func (c *Cluster) StartGateway(ctx context.Context, flags ...string) (endpoint string, err error) {
	at, err := c.startProxy(ctx, "gateway", flags)
	if err != nil {
		return "", err
	}
	return c.clientURL(at), nil
}

// StartGRPCProxy runs "etcd grpc-proxy" in front of the endpoints until the
// cluster closes. It returns the proxy's URL, which is always plaintext.
func (c *Cluster) StartGRPCProxy(ctx context.Context, flags ...string) (endpoint string, err error) {
	defaults := []string{"--data-dir=" + c.workspace.dir}
	if c.ca != nil {
		defaults = append(defaults, "--cacert="+c.ca.certFile(caName))
	}
	if c.cfg.ClientCertAuth {
		defaults = append(defaults, "--cert="+c.ca.certFile(CertUser), "--key="+c.ca.keyFile(CertUser))
	}
	at, err := c.startProxy(ctx, "grpc-proxy", append(defaults, flags...))
	if err != nil {
		return "", err
	}
	return "http://" + at.addr(), nil
}

// Relay puts a relay in front of a plaintext endpoint, such as a proxy's, until the cluster
// closes. It returns the relay's URL, and a function that aborts the connections through it.
func (c *Cluster) Relay(endpoint string) (url string, reset func(), err error) {
	var at port
	if err := c.claimPorts(&at); err != nil {
		return "", nil, err
	}
	open := newLink()
	r := newRelay(at.addr(), func(conn net.Conn) (route, error) {
		return route{target: strings.TrimPrefix(endpoint, "http://"), source: conn, requests: open, replies: open}, nil
	})
	c.onClose(r.close)
	return "http://" + at.addr(), r.reset, r.listen()
}

func (c *Cluster) startProxy(ctx context.Context, command string, flags []string) (at port, err error) {
	if err := c.claimPorts(&at); err != nil {
		return at, err
	}
	args := []string{command, "start", "--listen-addr=" + at.addr(), "--endpoints=" + strings.Join(c.Endpoints(), ",")}
	p, err := c.startProcess(command, slices.Concat(args, flags))
	if err != nil {
		return at, err
	}
	c.onClose(p.kill)
	return at, poll(ctx, "start "+command, func(ctx context.Context) error { return p.listening(ctx, at) })
}
