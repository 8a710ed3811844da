package main

import (
	"crypto/tls"
	"errors"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
)

// upstreamFlags say how to reach the cluster, in etcdctl's words.
type upstreamFlags struct {
	endpoints                     []string
	srvDomain, srvName            string
	cacert, cert, key             string
	insecureTransport, skipVerify bool
	user, password                string
	dialTimeout                   time.Duration
}

func (u *upstreamFlags) register(f *pflag.FlagSet) {
	f.StringArrayVar(&u.endpoints, "endpoints", nil, "comma-separated etcd endpoints (default 127.0.0.1:2379)")
	f.StringVarP(&u.srvDomain, "discovery-srv", "d", "", "domain whose SRV records list the endpoints")
	f.StringVar(&u.srvName, "discovery-srv-name", "", "suffix of the SRV service's name")
	f.StringVar(&u.cacert, "cacert", "", "CA bundle that verifies the members")
	f.StringVar(&u.cert, "cert", "", "client certificate")
	f.StringVar(&u.key, "key", "", "key of the client certificate")
	f.BoolVar(&u.insecureTransport, "insecure-transport", true, "use no TLS unless a file or an endpoint's scheme asks for it")
	f.BoolVar(&u.skipVerify, "insecure-skip-tls-verify", false, "do not verify the members' certificates")
	f.StringVar(&u.user, "user", "", "name[:password]")
	f.StringVar(&u.password, "password", "", "password, if --user has none")
	f.DurationVar(&u.dialTimeout, "dial-timeout", 5*time.Second, "limit for the first login")
}

func (u *upstreamFlags) config() (cfg clientv3.Config, opts []client.Option, err error) {
	cfg = clientv3.Config{Endpoints: u.endpoints, DialTimeout: u.dialTimeout, Username: u.user, Password: u.password}
	switch domain := strings.TrimSpace(u.srvDomain); {
	case domain != "" && u.endpoints != nil:
		return cfg, nil, errors.New("give --endpoints or --discovery-srv, not both")
	case domain != "":
		cfg.Endpoints = []string{"srv://" + domain + "/" + strings.TrimSpace(u.srvName)}
	case u.endpoints == nil:
		cfg.Endpoints = []string{"127.0.0.1:2379"}
	}
	if u.password == "" {
		cfg.Username, cfg.Password, _ = strings.Cut(u.user, ":")
	}
	if (cfg.Username == "") != (cfg.Password == "") {
		return cfg, nil, errors.New("give --user name:password, or both --user and --password")
	}
	switch {
	case u.skipVerify:
		cfg.TLS, err = transport.TLSInfo{CertFile: u.cert, KeyFile: u.key, InsecureSkipVerify: true}.ClientConfig()
	case u.cacert+u.cert+u.key != "":
		opts = append(opts, client.WithTLSFiles(u.cert, u.key, u.cacert))
	case !u.insecureTransport:
		cfg.TLS = &tls.Config{}
	}
	return cfg, opts, err
}
