package etcdtest

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"time"
)

// peerHost is the host in advertised peer URLs. It is never dialled.
//
// A partition has to know who made a connection, and requests do not always
// say: forwarded lease calls lack X-Server-From. So each member gets a SOCKS
// relay of its own, through HTTP_PROXY, which then dials the loopback port.
// Go bypasses proxies for loopback addresses, but not for this one.
const peerHost = "0.0.0.0"

// A direction is the way that messages flow between two members.
type direction struct{ from, to *Member }

// A peerNetwork decides which members hear each other.
type peerNetwork struct {
	mu     sync.Mutex      // guards the fields below
	byPort map[int]*Member // by peer port
	links  map[direction]*link
	// cuts holds the broken directions. A nil end stands for every member,
	// including those that join later.
	cuts map[direction]bool
}

func newPeerNetwork() *peerNetwork {
	return &peerNetwork{byPort: map[int]*Member{}, links: map[direction]*link{}, cuts: map[direction]bool{}}
}

func (n *peerNetwork) join(m *Member) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.byPort[m.peerPort.number] = m
	for _, other := range n.byPort {
		n.links[direction{m, other}] = newLink()
		n.links[direction{other, m}] = newLink()
	}
	n.applyCuts()
}

func (n *peerNetwork) cut(directions ...direction) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, d := range directions {
		n.cuts[d] = true
	}
	n.applyCuts()
}

func (n *peerNetwork) delay(a, b *Member, d time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.links[direction{a, b}].delay(d)
	n.links[direction{b, a}].delay(d)
}

// heal undoes every cut that names m.
func (n *peerNetwork) heal(m *Member) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for d := range n.cuts {
		if d.from == m || d.to == m {
			delete(n.cuts, d)
		}
	}
	for d, l := range n.links {
		if d.from == m || d.to == m {
			l.delay(0)
		}
	}
	n.applyCuts()
}

func (n *peerNetwork) applyCuts() {
	for d, l := range n.links {
		l.hold(n.cuts[d] || n.cuts[direction{from: d.from}] || n.cuts[direction{to: d.to}])
	}
}

// route handles a connection made by dialer.
func (n *peerNetwork) route(dialer *Member, conn net.Conn) (route, error) {
	port, err := acceptSOCKS(conn)
	if err != nil {
		return route{}, err
	}
	// The first request tells what the connection is for: etcd keeps separate
	// pools for streams, for other raft messages and for everything else.
	const streamRequest = "GET /raft/stream/"
	source := bufio.NewReader(conn)
	head, err := source.Peek(len(streamRequest))
	if err != nil {
		return route{}, err
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	acceptor := n.byPort[port]
	if acceptor == nil {
		return route{}, fmt.Errorf("no member has peer port %d", port)
	}
	out, back := n.links[direction{dialer, acceptor}], n.links[direction{acceptor, dialer}]
	switch {
	case string(head) == streamRequest: // messages flow from acceptor to dialer
		out = back
	case strings.Contains(string(head), " /raft"): // from dialer to acceptor
		back = out
	}
	return route{target: acceptor.peerPort.addr(), source: source, requests: out, replies: back}, nil
}

// acceptSOCKS grants a SOCKS 5 CONNECT to an IPv4 address and returns its port.
func acceptSOCKS(conn io.ReadWriter) (port int, err error) {
	const version, noAuth, connect, granted, ipv4 = 5, 0, 1, 0, 1
	var greeting [3]byte // version, one method, that method
	if _, err := io.ReadFull(conn, greeting[:]); err != nil {
		return 0, err
	}
	if _, err := conn.Write([]byte{version, noAuth}); err != nil {
		return 0, err
	}
	var request [10]byte // version, command, reserved, address type, address, port
	if _, err := io.ReadFull(conn, request[:]); err != nil {
		return 0, err
	}
	if request[0] != version || request[1] != connect || request[3] != ipv4 {
		return 0, fmt.Errorf("unsupported SOCKS request % x", request)
	}
	_, err = conn.Write([]byte{version, granted, 0, ipv4, 0, 0, 0, 0, 0, 0})
	return int(binary.BigEndian.Uint16(request[8:])), err
}
