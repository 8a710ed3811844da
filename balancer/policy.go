package balancer

import "slices"

// Candidate is a member that is fit for a call.
type Candidate struct {
	// Endpoint is the address that the client dials.
	Endpoint string
	// ID is the member's ID, or 0 if unknown.
	ID uint64
	// Writer marks the leader. If the client cannot reach or identify the leader,
	// it marks the member that writes go through instead.
	Writer bool

	conn *Conn
}

// writerOr returns the index of the writer, or else takes turns.
func writerOr(turn uint64, candidates []Candidate) int {
	if i := slices.IndexFunc(candidates, func(c Candidate) bool { return c.Writer }); i >= 0 {
		return i
	}
	return rotate(turn, candidates)
}

func rotate(turn uint64, candidates []Candidate) int { return int(turn % uint64(len(candidates))) }
