package timing

import "time"

// Looking up names.
const (
	// DNSRefresh is the default interval, as in gRPC's own resolver, and MinDNSRefresh spares the DNS server.
	DNSRefresh    = 30 * time.Second
	MinDNSRefresh = time.Second
	// DNSTimeout leaves the system's resolver time for two tries.
	DNSTimeout = 10 * time.Second
)

// Dialing.
const (
	// FirstReconnect and MaxReconnect bound gRPC's backoff. With its jitter, a member's return is seen within about a second.
	FirstReconnect = 100 * time.Millisecond
	MaxReconnect   = 800 * time.Millisecond
	// Connect is how long a dial and its handshakes may take, which allows for two lost SYNs.
	Connect = 5 * time.Second
	// ReconnectSpread is the window in which the clients of a lost connection dial again.
	ReconnectSpread = FirstReconnect
	// DialSpacing is what each endpoint of a long list adds to the wait after a failed dial. Many
	// dead ones then cost about as many dials a second as a few.
	DialSpacing = 50 * time.Millisecond
	// SlowDial is how long a step of a dial may take before another dial races it. It is above
	// the round trip between any two regions.
	SlowDial = 600 * time.Millisecond
	// Gather is how far behind the first member the others may be at the start, and still share its first calls.
	Gather = 2 * MinOverdue
)

// Replacing a connection.
const (
	// A member that has answered nothing for PingAfter is pinged. If its connection then
	// delivers no byte for PingTimeout, which covers three retransmissions, that is dead.
	PingAfter   = time.Second
	PingTimeout = 2 * time.Second
	// MaxRedial bounds the wait between dials in search of a better member behind one endpoint.
	MaxRedial = 10 * time.Second
	// FirstRead is how long a member that names a leader gets for its first read. Its peers
	// may be far away, and one that is cut off stops naming a leader within this time.
	FirstRead = 2 * Election
	// RetiredSilence is how long a connection that is no longer probed may stay silent. It is
	// well above [ServerTimeout], within which a live member answers a write.
	RetiredSilence = 30 * time.Second
)

// The pinned policy.
const (
	// Unpin is how long the pinned member may be in doubt before the others are dialed. Most doubts end sooner.
	Unpin = 40 * time.Millisecond
	// Repin is how long it must be healthy before the others are disconnected, so that dials do not flap.
	Repin = time.Second
)

// HTTP/2 pings, for those who ask for them, at a pace that etcd's enforcement policy accepts.
const (
	HTTP2Ping        = 3 * MinPingInterval
	HTTP2PingTimeout = MinPingInterval
)

// LogFlush is how long closing waits for a logger that blocks.
const LogFlush = 100 * time.Millisecond
