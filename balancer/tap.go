package balancer

import (
	"context"
	"encoding/binary"
	"net"
	"time"

	grpcbalancer "google.golang.org/grpc/balancer"
	"google.golang.org/grpc/credentials"

	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/timing"
)

// tappedCredentials are the connection's own, with a hook after the handshake. That is
// the one place where a balancer can see a SubConn's bytes, whatever dialer made it.
type tappedCredentials struct {
	credentials.TransportCredentials
	perRPC credentials.PerRPCCredentials
	// began and secured are called at the start and the end of a handshake.
	began   func()
	secured func(net.Conn) net.Conn
}

func (t *tappedCredentials) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	t.began()
	conn, info, err := t.TransportCredentials.ClientHandshake(ctx, authority, raw)
	if err != nil {
		return nil, nil, err
	}
	return t.secured(conn), info, nil
}

// tapBundle is how a SubConn takes credentials of its own.
type tapBundle struct{ creds *tappedCredentials }

func newTapBundle(opts grpcbalancer.BuildOptions, began func(), secured func(net.Conn) net.Conn) tapBundle {
	creds := &tappedCredentials{TransportCredentials: opts.DialCreds, began: began, secured: secured}
	if b := opts.CredsBundle; b != nil {
		creds.TransportCredentials, creds.perRPC = b.TransportCredentials(), b.PerRPCCredentials()
	}
	return tapBundle{creds}
}

func (b tapBundle) TransportCredentials() credentials.TransportCredentials { return b.creds }
func (b tapBundle) PerRPCCredentials() credentials.PerRPCCredentials       { return b.creds.perRPC }
func (b tapBundle) NewWithMode(string) (credentials.Bundle, error)         { return b, nil }

// HTTP/2's framing, from RFC 9113.
const (
	frameHeaderSize, settingSize                       = 9, 6
	dataFrame, headersFrame, resetFrame, settingsFrame = 0, 1, 3, 4
	endStream                                          = 1
	maxConcurrentStreams                               = 3
	// largeFrame is the size from which a frame can take a while to arrive.
	largeFrame = 4 << 10
	// fullFrame is the size at which servers split a longer message.
	fullFrame = 16 << 10
)

// tap reports a connection's traffic. It follows the frames that arrive, without keeping any.
type tap struct {
	net.Conn
	link *evidence.Link

	// field collects a frame's header, and then each of its settings.
	field  [frameHeaderSize]byte
	filled int
	// kind and size are the latest frame's, of whose payload left bytes are to come.
	kind       byte
	size, left int
	// unfinished has the open streams that have had a large frame, and whether that was since swept.
	unfinished map[uint32]bool
	swept      time.Time
}

func (t *tap) Write(p []byte) (int, error) {
	t.link.Written(len(p)) // at once: on a slow link it is the call that takes the time
	return t.Conn.Write(p)
}

func (t *tap) Read(p []byte) (int, error) {
	n, err := t.Conn.Read(p)
	t.received(p[:n])
	return n, err
}

func (t *tap) received(p []byte) {
	if len(p) == 0 {
		return
	}
	var large bool
	for rest := p; len(rest) > 0; large = large || t.inLargeFrame() {
		rest = rest[t.consume(rest):]
	}
	midMessage := t.inLargeFrame() && (t.left > 0 || t.size >= fullFrame)
	t.link.Received(len(p), large, evidence.Arrival{MidMessage: midMessage, Unfinished: len(t.unfinished) > 0})
}

func (t *tap) inLargeFrame() bool { return t.kind == dataFrame && t.size >= largeFrame }

// consume takes the beginning of p that belongs to one field or payload, and returns its length.
func (t *tap) consume(p []byte) (n int) {
	switch {
	case t.left == 0:
		n = t.fill(p, frameHeaderSize)
		if t.filled == 0 {
			t.size = int(binary.BigEndian.Uint32(t.field[:]) >> 8)
			t.kind, t.left = t.field[3], t.size
			t.followStream(binary.BigEndian.Uint32(t.field[5:]), t.field[4])
		}
		return n
	case t.kind == settingsFrame && t.size%settingSize == 0:
		n = t.fill(p, settingSize)
		if t.filled == 0 && binary.BigEndian.Uint16(t.field[:]) == maxConcurrentStreams {
			t.link.LimitStreams(binary.BigEndian.Uint32(t.field[2:]))
		}
	default:
		n = min(len(p), t.left)
	}
	t.left -= n
	return n
}

func (t *tap) followStream(id uint32, flags byte) {
	switch {
	case t.kind == resetFrame || t.kind == headersFrame && flags&endStream != 0:
		delete(t.unfinished, id)
	case t.inLargeFrame():
		// Watches stay open, and the end of a call that the client cancels is not announced.
		if time.Since(t.swept) > timing.LargeFrameMemory {
			recent := map[uint32]bool{}
			for id, since := range t.unfinished {
				if since {
					recent[id] = false
				}
			}
			t.unfinished, t.swept = recent, time.Now()
		}
		t.unfinished[id] = true
	}
}

// fill adds to a field of the given size. When that is whole, filled is 0 again.
func (t *tap) fill(p []byte, size int) int {
	n := copy(t.field[t.filled:size], p)
	t.filled = (t.filled + n) % size
	return n
}
