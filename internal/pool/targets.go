package pool

import (
	"errors"
	"maps"

	grpcresolver "google.golang.org/grpc/resolver"

	"github.com/outrigger/outrigger/internal/endpoint"
)

// setTargets gives the pool one connection per target.
func (p *Pool) setTargets(targets []endpoint.Target) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return
	}
	wanted := map[string]bool{}
	for _, t := range targets {
		wanted[t.Address] = true
		c := (*p.conns.Load())[t.Address]
		if c != nil && c.target.ServerName != t.ServerName {
			p.dropConn(c) // it was verified against a name that no longer applies
			c = nil
		}
		if c == nil {
			c = p.addConn(t)
		} else if !c.unresolved {
			continue
		}
		c.unresolved = t.Err != nil
		if !c.unresolved {
			c.Transport.Dial()
		} else if !errors.Is(t.Err, endpoint.ErrResolving) {
			c.Disconnected(t.Err.Error())
		}
	}
	for name, c := range *p.conns.Load() {
		if !wanted[name] {
			p.dropConn(c)
		}
	}
}

func (p *Pool) dropConn(c *Conn) {
	c.Transport.Disconnect()
	// Remove publishes a picker, which wakes a call that picked c as it disconnected.
	c.Remove()
	p.editConns(func(conns map[string]*Conn) { delete(conns, c.name) })
}

func (p *Pool) addConn(t endpoint.Target) *Conn {
	p.endpoints.hints.Lock()
	onlyAdvertised := p.endpoints.onlyAdvertised[t.Source]
	address, proxied := p.endpoints.proxied[t.Address]
	p.endpoints.hints.Unlock()
	if !proxied {
		address = grpcresolver.Address{Addr: t.Address, ServerName: t.ServerName}
	}
	c := &Conn{pool: p, name: t.Address, target: t}
	c.Transport = p.driver.NewTransport(c, address)
	c.Endpoint = p.monitor.Add(t.Address, c.Transport, onlyAdvertised)
	p.editConns(func(conns map[string]*Conn) { conns[c.name] = c })
	return c
}

func (p *Pool) editConns(edit func(map[string]*Conn)) {
	conns := maps.Clone(*p.conns.Load())
	edit(conns)
	p.conns.Store(&conns)
}
