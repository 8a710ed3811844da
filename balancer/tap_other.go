//go:build !unix

package balancer

import (
	"net"

	"github.com/outrigger/outrigger/internal/evidence"
)

func newTap(conn net.Conn, link *evidence.Link) net.Conn { return &tap{Conn: conn, link: link} }
