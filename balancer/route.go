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
	c := p.choose(p.View(), r)
	if c != nil && r.Need == Write && !c.ProvenSince(time.Now().Add(-staleProof)) {
		return nil
	}
	return c
}

func (p *Pool) choose(v *View, r Route) *Conn {
	if r.Need != Named {
		p.Start()
	}
	candidates := v.candidates(r.Need)
	if len(r.Avoid) > 0 && r.Need != Leader {
		if others := without(candidates, r.Avoid); len(others) > 0 {
			candidates = others
		}
	}
	if len(candidates) == 0 {
		return nil
	}
	call, policy := Call{Need: r.Need}, p.cfg.Policy
	if r.PreferLeader || r.Need == Leader || r.Need == Named {
		policy = leaderOnly{}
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

// Alternative is like [Pool.Choose], but returns nil rather than a connection to avoid.
func (p *Pool) Alternative(r Route) *Conn {
	if c := p.Choose(r); c != nil && !slices.Contains(r.Avoid, c) {
		return c
	}
	return nil
}

func without(candidates []Candidate, avoid []*Conn) []Candidate {
	return slices.DeleteFunc(slices.Clone(candidates), func(c Candidate) bool { return slices.Contains(avoid, c.conn) })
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
		if c := p.choose(v, r); c == nil {
			if err := p.hopeless(v, r); err != nil {
				return nil, err
			}
		} else if r.Need != Write || c.ProvenSince(fresh) {
			return c, nil
		} else {
			verified = c.Verify(fresh)
		}
		select {
		case <-v.Changed():
		case <-verified:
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
