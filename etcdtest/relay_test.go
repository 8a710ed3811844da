package etcdtest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"
)

// relayed returns the two ends of a connection through a member's client
// relay, with no etcd behind it. The link suffers fault from the start.
func relayed(t *testing.T, fault func(*Member)) (m *Member, client, server net.Conn) {
	backend, err := net.Listen("tcp4", "127.0.0.1:0")
	must(t, err)
	defer backend.Close()
	m = &Member{cluster: &Cluster{peers: newPeerNetwork()}, Name: "m", requests: newLink(), replies: newLink(), down: true}
	m.clientRelay = newRelay("127.0.0.1:0", func(conn net.Conn) (route, error) {
		return route{backend.Addr().String(), conn, m.requests, m.replies}, nil
	})
	must(t, m.clientRelay.listen())
	t.Cleanup(m.clientRelay.close)
	fault(m)
	client, err = net.Dial("tcp4", m.clientRelay.listener.Addr().String())
	must(t, err)
	server, err = backend.Accept()
	must(t, err)
	t.Cleanup(func() { client.Close(); server.Close() })
	return m, client, server
}

func expectRead(t *testing.T, conn net.Conn, want error) {
	t.Helper()
	limit := 10 * time.Second
	if want == os.ErrDeadlineExceeded {
		limit = 50 * time.Millisecond
	}
	_ = conn.SetReadDeadline(time.Now().Add(limit))
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, want) {
		t.Fatalf("read: %v, want %v", err, want)
	}
}

func TestBlackholeHoldsBytesUntilHeal(t *testing.T) {
	m, client, server := relayed(t, (*Member).Blackhole)
	_, _ = io.WriteString(client, "q")
	_, _ = io.WriteString(server, "a")
	expectRead(t, server, os.ErrDeadlineExceeded)
	expectRead(t, client, os.ErrDeadlineExceeded)
	must(t, m.Heal())
	expectRead(t, server, nil)
	expectRead(t, client, nil)
}

func TestBlackholeHidesACloseAndDropsWhatPrecededIt(t *testing.T) {
	m, client, server := relayed(t, (*Member).Blackhole)
	_, _ = io.WriteString(client, "q")
	client.Close()
	eventually(t, "count the close", func(context.Context) error {
		if open, total := m.Connections(); open != 0 || total != 1 {
			return fmt.Errorf("%d open of %d", open, total)
		}
		return nil
	})
	expectRead(t, server, os.ErrDeadlineExceeded)
	must(t, m.Heal())
	expectRead(t, server, io.EOF)
}

func TestResetLosesWithheldReplies(t *testing.T) {
	m, client, server := relayed(t, (*Member).DropReplies)
	_, _ = io.WriteString(client, "q")
	expectRead(t, server, nil)
	_, _ = io.WriteString(server, "a")
	expectRead(t, client, os.ErrDeadlineExceeded)
	m.ResetConnections()
	must(t, m.Heal())
	expectRead(t, client, syscall.ECONNRESET)
}

func TestNothingPassesOnceResetReturns(t *testing.T) {
	for range 500 {
		m, client, server := relayed(t, (*Member).DropReplies)
		m.ResetConnections()
		must(t, m.Heal())
		_, _ = io.WriteString(server, "a")
		expectRead(t, client, syscall.ECONNRESET)
	}
}

func TestDelayKeepsOrderAndThroughput(t *testing.T) {
	const delay = 100 * time.Millisecond
	_, client, server := relayed(t, func(m *Member) { m.Delay(delay) })
	sent := make([]byte, 8<<20) // 256 reads, so 25 s if each waited its turn
	rand.Read(sent)
	began := time.Now()
	_, _ = client.Write(sent)
	client.Close()
	got, err := io.ReadAll(server)
	must(t, err)
	if took := time.Since(began); !bytes.Equal(got, sent) || took < delay || took > 50*delay {
		t.Errorf("%d of %d bytes arrived in %v", len(got), len(sent), took)
	}
}
