package timing

import "time"

// Retrying.
const (
	// FirstBackoff is clientv3's wait between attempts. MaxBackoff lets a call notice the end of an election in time.
	FirstBackoff = 25 * time.Millisecond
	MaxBackoff   = Election
	// GiveUp is how long a call with no deadline waits for a usable member. A cluster restarts in less.
	GiveUp = 30 * time.Second
	// DeadlineSkew is how much sooner than the caller's the server's copy of a deadline may expire.
	DeadlineSkew = 100 * time.Millisecond
	// DeadlineReached is how close to its deadline a call counts as ended by it.
	DeadlineReached = time.Millisecond
)

// Supervising an attempt.
const (
	// Recheck is the longest that a member goes unproven under an overdue call.
	Recheck = 500 * time.Millisecond
	// HedgePoll is how often a hedge is reconsidered while it waits for the budget, or runs.
	HedgePoll = 20 * time.Millisecond
	// MinBulkWait is the least time after which a bulk call is stuck, and FirstBulkWait the time
	// for a bulk read before any has been timed.
	MinBulkWait   = 5 * MinOverdue
	FirstBulkWait = time.Second
	// ReplyAfterElection is how long a write's reply may trail the news of an election, and
	// BulkReplyAfterElection how much longer that of a large one.
	ReplyAfterElection     = 4 * MinOverdue
	BulkReplyAfterElection = time.Second
)

// The layers above retry, and hooks.
const (
	// ReceiptTTL is how long receipts outlast their client. It leaves room for three renewals to fail.
	ReceiptTTL     = time.Minute
	ReceiptRenewal = ReceiptTTL / 4
	// EventDelay lets the events for hooks gather, so that a call does not pay for waking a goroutine.
	EventDelay = 20 * time.Millisecond
)

// Batching.
const (
	// MaxBatchWait bounds a call's wait for others to share its request, for members that are stuck.
	MaxBatchWait = 5 * time.Millisecond
	// Distant is the duration of a request beyond which that wait would end before any does.
	Distant = 4 * MaxBatchWait
	// QuickestMemory is how long the quickest read stands for what the distance alone costs.
	QuickestMemory = time.Minute
	// FirstBatchPause is how long batches are left off after a refusal, which may have been an accident.
	FirstBatchPause = 10 * time.Second
	// MaxBatchPause is how seldom a server that keeps refusing them is tried again.
	MaxBatchPause = time.Hour
)
