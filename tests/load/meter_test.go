package load

import (
	"bytes"
	"net"
	"slices"
	"sync/atomic"
	"testing"
)

type discardingConn struct{ net.Conn }

func (discardingConn) Write(p []byte) (int, error) { return len(p), nil }

func TestRequestsAreCountedHoweverWritesAreSplit(t *testing.T) {
	// The payloads are full of the byte that marks a HEADERS frame.
	frame := func(kind byte, size int) []byte {
		return append([]byte{byte(size >> 16), byte(size >> 8), byte(size), kind, 0, 0, 0, 0, 1}, bytes.Repeat([]byte{1}, size)...)
	}
	const data, headers, settings = 0, 1, 4
	stream := slices.Concat([]byte("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
		frame(settings, 0), frame(headers, 40), frame(data, 70000), frame(headers, 7), frame(data, 300), frame(headers, 0))
	for _, size := range []int{1, 2, 8, 9, 10, 4096, len(stream)} {
		var requests atomic.Int64
		conn := &requestCounter{Conn: discardingConn{}, requests: &requests, skip: prefaceSize}
		for part := range slices.Chunk(stream, size) {
			if _, err := conn.Write(part); err != nil {
				t.Fatal(err)
			}
		}
		if got := requests.Load(); got != 3 {
			t.Errorf("writes of %d bytes: counted %d requests, want 3", size, got)
		}
	}
}
