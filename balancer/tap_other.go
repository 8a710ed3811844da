//go:build !unix

package balancer

import (
	"net"

	"github.com/outrigger/outrigger/health"
)

func newTap(conn net.Conn, link *health.Link) net.Conn { return &tap{Conn: conn, link: link} }
