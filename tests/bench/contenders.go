package main

import (
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
)

// A contender is a way to make a client.
type contender struct {
	name    string
	connect func(clientv3.Config) (*clientv3.Client, error)
}

func stock() contender { return contender{"clientv3", clientv3.New} }

// stockOn knows one member alone. On the leader, it shows the most that routing writes can gain.
func stockOn(m *etcdtest.Member) contender {
	return contender{connect: func(cfg clientv3.Config) (*clientv3.Client, error) {
		cfg.Endpoints = []string{m.DirectEndpoint()}
		return clientv3.New(cfg)
	}}
}

func tuned() contender {
	return contender{"tuned clientv3", func(cfg clientv3.Config) (*clientv3.Client, error) { return clientv3.New(load.Tuned(cfg)) }}
}

func outrigger(opts ...client.Option) contender {
	return contender{"Outrigger", func(cfg clientv3.Config) (*clientv3.Client, error) { return client.New(cfg, opts...) }}
}

// relayed reaches the members through the relays, where faults are injected.
func relayed(c *etcdtest.Cluster) clientv3.Config {
	return clientv3.Config{Endpoints: c.Endpoints(), TLS: c.ClientTLS(), Logger: zap.NewNop()}
}

// direct bypasses the relays, which run in this process and would blur its costs.
func direct(c *etcdtest.Cluster) clientv3.Config {
	cfg := relayed(c)
	for i, m := range c.Members() {
		cfg.Endpoints[i] = m.DirectEndpoint()
	}
	return cfg
}
