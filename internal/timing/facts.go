// Package timing holds the library's durations, one file to a subject. Each comes with its
// reason, and one that depends on another is derived from it.
//
// A pair named First and Max bounds a wait that doubles; see package backoff.
package timing

import "time"

// What etcd, gRPC and TCP do by default.
const (
	// Election is how long a follower waits for its leader. It stands for election within twice that.
	Election = time.Second
	// ServerTimeout is how long etcd works on a request before it answers with a timeout.
	ServerTimeout = 5*time.Second + 2*Election
	// MinLeaseTTL is the shortest lease that etcd grants.
	MinLeaseTTL = 2 * Election
	// MinPingInterval is the shortest interval of HTTP/2 pings that gRPC allows.
	MinPingInterval = 10 * time.Second
	// MaxRetransmit is the longest that TCP waits before it tries a silent path again.
	MaxRetransmit = 2 * time.Minute
)

// MaxAvoidance bounds how long a member that keeps relapsing is passed over, so that a repair shows soon.
const MaxAvoidance = 32 * time.Second
