package timing

import "time"

// Watches.
const (
	// CursorRefresh is how often the cursors of quiet watches are brought up to date. Compactions are minutes apart.
	CursorRefresh = 5 * time.Second
	// QuietCursorRefresh is the same on a stream that is quiet as a whole.
	QuietCursorRefresh = 3 * CursorRefresh
	// RhythmSlack is how much longer than its usual gaps a busy stream may be silent before its member is probed.
	RhythmSlack = MinOverdue / 5
	// EarlyMove is how long that probe gets before a peer is asked, and the stream moves if that
	// answers first. With etcd's catching up in rounds of 100 ms, events are then 150 ms late at most.
	EarlyMove = 2 * RhythmSlack
	// EarlyMovePerWatch is added for each watch, since moving many is not cheap.
	EarlyMovePerWatch = 50 * time.Microsecond
	// ProgressRetry is how long a caller's progress request waits before it is repeated. etcd
	// drops it while a watcher catches up, which takes rounds of 100 ms.
	ProgressRetry = 250 * time.Millisecond
	// StreamReturn is about how long after its own member's recovery a stream returns there,
	// so that a member which flaps does not draw it back and forth.
	StreamReturn = 25 * time.Second
	// A stream through a proxy is asked for a sign of life after ProxiedQuiet, since probes may reach another member.
	ProxiedQuiet = 2 * time.Second
	// It gets FirstProxiedAnswer for that, and up to MaxProxiedAnswer if no member behind the proxy is as quick.
	FirstProxiedAnswer = 500 * time.Millisecond
	MaxProxiedAnswer   = MaxAvoidance
)

// Lease renewals.
const (
	// A renewal may take a sixth of the shortest TTL on its stream, within these bounds.
	// clientv3 renews at a third, which leaves room for three tries.
	MinRenewalWait = 300 * time.Millisecond
	MaxRenewalWait = 2 * time.Second
	// RenewalBacklog is about how long a renewal may queue in the server, where no urgent one can pass it.
	RenewalBacklog = 50 * time.Millisecond
	// FirstLeaderAvoidance is how long renewals keep from a leader that has failed them, up to [MaxAvoidance].
	FirstLeaderAvoidance = time.Second
)

// Locks.
const (
	// LockRetry is the wait between the tries of a step that has to succeed. Each comes out of a lease's TTL.
	LockRetry = 50 * time.Millisecond
	// WatchOwnKey spares a hold that is shorter the cost of a watch.
	WatchOwnKey = 200 * time.Millisecond
	// LeaveQueue is how long a failed acquisition waits for its key's removal before that goes on in the background.
	LeaveQueue = 250 * time.Millisecond
	// TimerSlack is taken off each hold, for the timer that ends it may fire late.
	TimerSlack = 10 * time.Millisecond
	// FirstQuorumRetry is the first window in which rivals for a lock on several clusters try again.
	FirstQuorumRetry = 20 * time.Millisecond
)
