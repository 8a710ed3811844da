// Package retry makes unary etcd calls ride through member failures without ever
// applying a write twice.
//
// Reads are retried, and hedged on another member when theirs falls silent. A write
// is sent again only on proof that it did not run, or where a repeat cannot apply twice.
// When its fate stays open, the caller is told so, and [OutcomeOf] reads that from the
// error.
package retry

import (
	"context"
	"time"
)

// Config configures the interceptors. Zero fields take their defaults.
type Config struct {
	// MaxAttempts bounds the attempts of one call, hedges aside. The default is 100.
	MaxAttempts uint
	// Backoff is the first wait between attempts. The default is 25 ms.
	Backoff time.Duration
	// Jitter is the fraction by which each wait varies either way. The default is 0.5.
	Jitter float64
	// GiveUpAfter is how long a call with no deadline waits for a usable member. The
	// default is 30 s; a negative value waits for ever.
	GiveUpAfter time.Duration
	// MonotonicReads keeps serializable reads from going back behind a revision that
	// the connection has seen.
	MonotonicReads bool
	// BatchReads lets reads that are waiting share a request, and BatchWrites Puts and Deletes.
	// See the options of package client.
	BatchReads, BatchWrites bool
	// ReceiptPrefix, if set, makes key-value writes exactly-once, with receipts stored under it.
	ReceiptPrefix string
	// Observer, if set, receives each [Event]. It is called concurrently, and must not block.
	Observer func(Event)
	// Credentials, if set, supplies the auth token.
	Credentials Credentials
}

// Credentials is the source of a client's auth token.
type Credentials interface {
	// Token returns the present token, or "" if there is none.
	Token() string
	// Refresh replaces a token that etcd has refused, unless that has been done already.
	Refresh(ctx context.Context, refused string) error
}
