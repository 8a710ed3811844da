package retry

import "github.com/outrigger/outrigger/internal/rpc"

// Outcome is what is known of whether a write took effect. It prints as plain words.
type Outcome = rpc.Outcome

const (
	// Unknown writes may have been applied, or may yet be, at any later time.
	Unknown Outcome = rpc.Unknown
	// NotApplied writes have had no effect and never will.
	NotApplied Outcome = rpc.NotApplied
	// Applied writes took effect.
	Applied Outcome = rpc.Applied
)

// OutcomeOf says whether the write that returned err took effect. It answers
// [NotApplied] only on proof that covers every attempt of the call.
//
// An expired context proves nothing, and neither do ErrCompacted, ErrFutureRev and
// ErrPermissionDenied, which some Txns get although they are applied. Those are [Unknown].
// A [Recorder] knows the request and whether it was sent, and can often say more.
func OutcomeOf(err error) Outcome { return rpc.OutcomeOf(err) }
