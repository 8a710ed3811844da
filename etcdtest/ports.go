package etcdtest

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
)

// Ports come from below the ephemeral range, so that the kernel never hands
// one to somebody else while its member is down.
const firstPort, portCount = 20000, 10000

// A port is a loopback TCP port that no other cluster, in any process, will
// pick. The claim is the UDP port of the same number: it is exclusive, leaves
// the TCP port free to open and close, and ends with this process.
type port struct {
	number int
	claim  net.PacketConn
}

func claimPort() (p port, err error) {
	for range 200 {
		p.number = firstPort + rand.IntN(portCount)
		if p.claim, err = net.ListenPacket("udp4", p.addr()); err != nil {
			continue
		}
		var listener net.Listener
		if listener, err = net.Listen("tcp4", p.addr()); err == nil {
			listener.Close()
			return p, nil
		}
		p.release()
	}
	return port{}, fmt.Errorf("no free loopback port: %w", err)
}

func (p port) addr() string { return "127.0.0.1:" + strconv.Itoa(p.number) }

func (p port) release() { p.claim.Close() }
