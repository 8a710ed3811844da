package balancer

import (
	"context"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/health"
)

// Need is what a call requires of the member that serves it.
type Need uint8

const (
	// Read needs a member that reaches a quorum.
	Read Need = iota
	// LocalRead prefers such a member, but any that answers will do.
	LocalRead
	// Write needs quorum to be proven. It waits in the client while the leader is in doubt.
	Write
	// Leader is a Write that only the leader takes.
	Leader
	// Stream is a watch. It keeps to one member, and needs no quorum once that is lost.
	Stream
	// Named is about one member, which the caller chose by dialing it alone. Health plays no part.
	// Among several members it goes to the leader.
	Named
	needs
)

// staleProof is how old a member's proof may be when it takes a write. After a
// longer lull the write waits for one probe, lest it go to a leader long gone.
const staleProof = 5 * time.Second

// Route describes a call to [Pool.Choose] and [Pool.Await].
type Route struct {
	Need Need
	// Shape, if set, passes over members that have lately left such calls unanswered.
	Shape health.Shape
	// Carrier is the connection that a stream is on already.
	Carrier *Conn
	// Avoid lists connections to pass over if there are others.
	Avoid []*Conn
	// PreferLeader takes the leader if it is fit and not to be avoided, whatever the policy.
	PreferLeader bool
	// Group keeps streams together: those of one group go to one member.
	Group uint64
	// FailFast ends the wait once every endpoint is unreachable.
	FailFast bool
	// Resuming marks a stream that has been served before, and waits out anything that may pass.
	Resuming bool
}

// FailsFast reports whether a call's options turn wait-for-ready off.
func FailsFast(opts []grpc.CallOption) (failFast bool) {
	for _, opt := range opts {
		if o, ok := opt.(grpc.FailFastCallOption); ok {
			failFast = o.FailFast
		}
	}
	return failFast
}

// Choose returns the connection for a call, or nil if the call has to wait.
// With no connection to avoid, it takes no lock and allocates nothing.
func (p *Pool) Choose(r Route) *Conn {
	v := p.View()
	c := p.choose(v, r)
	if c != nil && r.Need == Write && !c.ProvenSince(time.Now().Add(-staleProof)) {
		return nil
	}
	if c != nil && !p.gathering(v, r, c).IsZero() {
		return nil
	}
	return c
}

// gathering returns until when a call is to wait for the other members to connect, or zero.
// A new client's whole first burst would otherwise go to the first member that answers.
func (p *Pool) gathering(v *View, r Route, c *Conn) time.Time {
	if v.gatherUntil.IsZero() || r.Need == Stream || c.InFlight.Load() == 0 || !time.Now().Before(v.gatherUntil) {
		return time.Time{}
	}
	return v.gatherUntil
}

func (p *Pool) choose(v *View, r Route) *Conn {
	if r.Need != Named {
		p.Start()
	}
	candidates := v.candidates(r.Need)
	if r.Need != Leader {
		candidates = preferring(candidates, func(c *Conn) bool { return !slices.Contains(r.Avoid, c) })
		candidates = preferring(candidates, r.suits)
	}
	if len(candidates) == 0 {
		return nil
	}
	call, policy := Call{Need: r.Need}, p.cfg.Policy
	if r.PreferLeader || r.Need == Leader || r.Need == Named {
		policy = leaderOnly{}
	}
	if r.Need == Stream && len(candidates) > 1 && !slices.ContainsFunc(candidates, func(c Candidate) bool { return r.suits(c.conn) }) {
		// The servers take few streams, so each must take its share.
		return slices.MinFunc(candidates, func(a, b Candidate) int { return a.conn.Streams() - b.conn.Streams() }).conn
	}
	if r.Need == Stream {
		call.Turn = uint64(v.home(p.homeTurn()+r.Group, candidates))
	} else {
		call.Turn = p.turns[r.Need].Add(1)
	}
	// A policy's index out of range is wrapped, which is kinder than a panic in every call.
	return candidates[rotate(uint64(policy.Pick(call, candidates)), candidates)].conn
}

// Leader returns the connection to the leader, or nil unless that is known and takes writes.
func (p *Pool) Leader() *Conn {
	v := p.View()
	for _, c := range v.candidates(Write) {
		if c.Writer && c.ID != 0 && c.ID == v.Leader {
			return c.conn
		}
	}
	return nil
}

func (r *Route) suits(c *Conn) bool {
	if r.Need != Stream {
		return !c.Avoids(r.Shape)
	}
	link := c.Link()
	return c == r.Carrier || link == nil || c.HasRoom(link)
}

// preferring returns the candidates that are such, or all if none is.
func preferring(candidates []Candidate, such func(*Conn) bool) []Candidate {
	other := func(c Candidate) bool { return !such(c.conn) }
	if !slices.ContainsFunc(candidates, other) {
		return candidates
	}
	if preferred := slices.DeleteFunc(slices.Clone(candidates), other); len(preferred) > 0 {
		return preferred
	}
	return candidates
}

// Await waits until a member is fit for the call. Its errors are gRPC statuses, and
// prove that the call was not sent.
func (p *Pool) Await(ctx context.Context, r Route) (*Conn, error) {
	// A member that takes longer than staleProof to answer must not stay stale for ever.
	fresh := time.Now().Add(-staleProof)
	for {
		v := p.View()
		var verified <-chan struct{}
		if v.Leaderless && RequiresLeader(ctx) {
			return nil, rpctypes.ErrGRPCNoLeader
		}
		var gathered <-chan time.Time
		switch c := p.choose(v, r); {
		case c == nil:
			if err := p.hopeless(v, r); err != nil {
				return nil, err
			}
		case r.Need == Write && !c.ProvenSince(fresh):
			verified = c.Verified(fresh)
		default:
			until := p.gathering(v, r, c)
			if until.IsZero() {
				return c, nil
			}
			gathered = time.After(time.Until(until))
		}
		select {
		case <-v.Changed():
		case <-verified:
		case <-gathered:
		case <-p.ctx.Done():
			return nil, grpc.ErrClientConnClosing //nolint:staticcheck // the value that gRPC itself returns
		case <-ctx.Done():
			return nil, status.Errorf(status.FromContextError(ctx.Err()).Code(), "%v while waiting for a usable etcd member: %v", ctx.Err(), p.View())
		}
	}
}

// hopeless returns the error for a call that should not wait.
func (p *Pool) hopeless(v *View, r Route) error {
	switch unusable := p.unusable.Load(); {
	case unusable != nil:
		return status.Errorf(codes.InvalidArgument, "outrigger: %v", *unusable)
	case r.Resuming:
	case v.distrusted():
		// Not Unavailable, on which clientv3 would try again for ever.
		return status.Errorf(codes.FailedPrecondition, "outrigger: TLS verification fails on every endpoint: %v", v)
	case v.all(health.Learner):
		return rpctypes.ErrGRPCNotSupportedForLearner
	case r.FailFast && v.all(health.Unreachable):
		return status.Errorf(codes.Unavailable, "outrigger: no usable etcd member: %v", v)
	}
	return nil
}
