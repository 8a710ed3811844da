//go:build unix

package balancer

import (
	"io"
	"net"
	"os"
	"syscall"

	"google.golang.org/grpc/mem"

	"github.com/outrigger/outrigger/internal/evidence"
)

// socketTap keeps what gRPC does for a bare socket: it holds no buffer while it waits for bytes.
type socketTap struct {
	*tap
	raw syscall.RawConn

	// read is tryRead, bound once. The fields below are its arguments and results.
	read func(fd uintptr) bool
	pool mem.BufferPool
	want int
	buf  *[]byte
	n    int
	err  error
}

func newTap(conn net.Conn, link *evidence.Link) net.Conn {
	t := &tap{Conn: conn, link: link}
	switch conn.(type) {
	case *net.TCPConn, *net.UnixConn:
		if raw, err := conn.(syscall.Conn).SyscallConn(); err == nil {
			s := &socketTap{tap: t, raw: raw}
			s.read = s.tryRead
			return s
		}
	}
	return t
}

// ReadOnReady is the method that gRPC's transport looks for.
func (s *socketTap) ReadOnReady(size int, pool mem.BufferPool) (*[]byte, int, error) {
	s.pool, s.want = pool, size
	if err := s.raw.Read(s.read); err != nil {
		return nil, 0, err
	}
	buf := s.buf
	s.buf = nil
	if buf != nil {
		s.received((*buf)[:s.n])
		return buf, s.n, nil
	}
	if s.err != nil {
		return nil, 0, os.NewSyscallError("read", s.err)
	}
	return nil, 0, io.EOF
}

func (s *socketTap) tryRead(fd uintptr) (done bool) {
	buf := s.pool.Get(s.want)
	for s.err = syscall.EINTR; s.err == syscall.EINTR; {
		s.n, s.err = syscall.Read(int(fd), *buf)
	}
	if s.n > 0 {
		s.buf = buf
	} else {
		s.pool.Put(buf)
	}
	return s.err != syscall.EAGAIN
}
