// Package fakedns is a small DNS server on loopback, for tests. It serves A and SRV records over UDP.
package fakedns

import (
	"context"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
)

// Server answers for the names it has been given, and says that no other exists.
type Server struct {
	conn net.PacketConn

	// mu guards the fields below.
	mu       sync.Mutex
	hosts    map[string][]string
	services map[string][]net.SRV
	failing  bool
	failures int
}

// Start starts a server that stops when the test ends.
func Start(tb testing.TB) *Server {
	tb.Helper()
	conn, err := new(net.ListenConfig).ListenPacket(tb.Context(), "udp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	s := &Server{conn: conn, hosts: map[string][]string{}, services: map[string][]net.SRV{}}
	var serving sync.WaitGroup
	serving.Go(s.serve)
	tb.Cleanup(func() {
		_ = conn.Close()
		serving.Wait()
	})
	return s
}

// Resolver returns a resolver that asks this server and no other.
func (s *Server) Resolver() *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "udp", s.conn.LocalAddr().String())
	}}
}

// SetHost replaces the IPv4 addresses of a name.
func (s *Server) SetHost(name string, ips ...string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hosts[name] = ips
}

// SetSRV replaces the SRV records of a name, such as "_etcd-client._tcp.example.test".
func (s *Server) SetSRV(name string, records ...net.SRV) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.services[name] = records
}

// SetFailing makes every query fail with SERVFAIL, or ends that.
func (s *Server) SetFailing(failing bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failing = failing
}

// Failures counts the queries that [Server.SetFailing] has made fail.
func (s *Server) Failures() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failures
}

func (s *Server) serve() {
	packet := make([]byte, 1500)
	for {
		n, from, err := s.conn.ReadFrom(packet)
		if err != nil {
			return
		}
		var query dnsmessage.Message
		if query.Unpack(packet[:n]) != nil || len(query.Questions) != 1 {
			continue
		}
		if reply, err := s.answer(query.ID, query.Questions[0]).Pack(); err == nil {
			_, _ = s.conn.WriteTo(reply, from) // the resolver asks again
		}
	}
}

func (s *Server) answer(id uint16, q dnsmessage.Question) *dnsmessage.Message {
	s.mu.Lock()
	defer s.mu.Unlock()
	reply := &dnsmessage.Message{
		ID: id, Response: true, Authoritative: true, RecursionAvailable: true,
		Questions: []dnsmessage.Question{q},
	}
	add := func(body dnsmessage.ResourceBody) {
		reply.Answers = append(reply.Answers, dnsmessage.Resource{Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: body})
	}
	switch name := strings.TrimSuffix(q.Name.String(), "."); {
	case s.failing:
		s.failures++
		reply.RCode = dnsmessage.RCodeServerFailure
	case len(s.hosts[name])+len(s.services[name]) == 0:
		reply.RCode = dnsmessage.RCodeNameError
	case q.Type == dnsmessage.TypeA:
		for _, ip := range s.hosts[name] {
			add(&dnsmessage.AResource{A: netip.MustParseAddr(ip).As4()})
		}
	case q.Type == dnsmessage.TypeSRV:
		for _, r := range s.services[name] {
			add(&dnsmessage.SRVResource{Target: dnsmessage.MustNewName(r.Target + "."), Port: r.Port})
		}
	}
	return reply
}
