package timing

import "time"

// Logins, which cost the cluster a password hash and a Raft entry each.
const (
	// FirstLoginPause is how long after a login one member's refusal of the token is not enough
	// for another. It doubles while new tokens keep being refused.
	FirstLoginPause = time.Second
	// MaxLoginPause is the default life of a token.
	MaxLoginPause = 5 * time.Minute
	// LoginSpread is the window in which the clients log in whose probes were refused together.
	LoginSpread = StreamProbe
	// TokenCheck is how long a probe waits, with no member proven, before its token is suspected.
	TokenCheck = 2 * QuorumStalled
	// TokenTouch is how long a member may go without seeing a simple token that is in use
	// and cannot be renewed. Its life on each member is whole seconds, and not told.
	TokenTouch = time.Second
)
