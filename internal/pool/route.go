package pool

import (
	"context"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

// ErrClosed is gRPC's own error for a closed connection, which callers compare with.
var ErrClosed = grpc.ErrClientConnClosing //nolint:staticcheck // gRPC still returns it

// Route describes a call to [Pool.Choose] and [Pool.Await].
type Route struct {
	Need rpc.Need
	// Shape, if set, passes over members that have lately left such calls unanswered.
	Shape rpc.Shape
	// Current is the connection that a stream is on already.
	Current *Conn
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

// Choose returns the connection for a call, or nil if the call has to wait.
// With no connection to avoid, it takes no lock and allocates nothing.
func (p *Pool) Choose(r Route) *Conn {
	v := p.View()
	c := p.choose(v, r)
	if c != nil && r.Need == rpc.NeedWrite && !c.ProvenSince(time.Now().Add(-timing.WriteProof)) {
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
	if v.gatherUntil.IsZero() || r.Need == rpc.NeedStream || c.InFlight.Load() == 0 || !time.Now().Before(v.gatherUntil) {
		return time.Time{}
	}
	return v.gatherUntil
}

func (p *Pool) choose(v *View, r Route) *Conn {
	if r.Need != rpc.NeedNamed {
		p.Start()
	}
	candidates := v.candidates(r.Need)
	if r.Need != rpc.NeedLeader {
		candidates = preferring(candidates, func(c *Conn) bool { return !slices.Contains(r.Avoid, c) })
		candidates = preferring(candidates, r.suits)
	}
	if len(candidates) == 0 {
		return nil
	}
	if r.PreferLeader || r.Need == rpc.NeedLeader || r.Need == rpc.NeedNamed {
		if i := slices.IndexFunc(candidates, func(c Candidate) bool { return c.Writer }); i >= 0 {
			return candidates[i].Conn
		}
		return candidates[rotate(p.turns[r.Need].Add(1), candidates)].Conn
	}
	if r.Need == rpc.NeedStream && len(candidates) > 1 && !slices.ContainsFunc(candidates, func(c Candidate) bool { return r.suits(c.Conn) }) {
		// The servers take few streams, so each must take its share.
		return slices.MinFunc(candidates, func(a, b Candidate) int { return a.Conn.Streams() - b.Conn.Streams() }).Conn
	}
	if r.Need == rpc.NeedStream {
		return p.cfg.Pick(r.Need, uint64(v.steadyIndex(p.streamTurn()+r.Group, candidates)), candidates)
	}
	return p.cfg.Pick(r.Need, p.turns[r.Need].Add(1), candidates)
}

func rotate(turn uint64, candidates []Candidate) int { return int(turn % uint64(len(candidates))) }

// ChooseUntimed is for a call that no interceptor has directed, and that cannot wait here. If
// it returns neither a connection nor an error, the call is to be offered again with the next view.
func (p *Pool) ChooseUntimed(need rpc.Need) (*Conn, error) {
	v, route := p.View(), Route{Need: need, FailFast: true}
	c := p.choose(v, route)
	if c == nil {
		return nil, p.failFast(v, route)
	}
	c.Verify(time.Now().Add(-timing.UntimedProof))
	return c, nil
}

// Leader returns the connection to the leader, or nil unless that is known and takes writes.
func (p *Pool) Leader() *Conn {
	v := p.View()
	for _, c := range v.candidates(rpc.NeedWrite) {
		if c.Writer && c.ID != 0 && c.ID == v.Leader {
			return c.Conn
		}
	}
	return nil
}

func (r *Route) suits(c *Conn) bool {
	if r.Need != rpc.NeedStream {
		return !c.Avoids(r.Shape)
	}
	link := c.Link()
	return c == r.Current || link == nil || c.HasRoom(link)
}

// preferring returns the candidates that are such, or all if none is.
func preferring(candidates []Candidate, such func(*Conn) bool) []Candidate {
	other := func(c Candidate) bool { return !such(c.Conn) }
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
	// A member that takes longer than timing.WriteProof to answer must not stay stale for ever.
	fresh := time.Now().Add(-timing.WriteProof)
	for {
		v := p.View()
		var verified <-chan struct{}
		if err := p.ended(ctx); err != nil {
			return nil, err
		}
		if v.Leaderless && rpc.RequiresLeader(ctx) {
			return nil, rpctypes.ErrGRPCNoLeader
		}
		var gathered <-chan time.Time
		switch c := p.choose(v, r); {
		case c == nil:
			if err := p.failFast(v, r); err != nil {
				return nil, err
			}
		case r.Need == rpc.NeedWrite && !c.ProvenSince(fresh):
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
		case <-ctx.Done():
		}
	}
}

// ended returns the error for a call whose caller or channel is gone, or nil.
func (p *Pool) ended(ctx context.Context) error {
	switch {
	case p.ctx.Err() != nil:
		return ErrClosed
	case ctx.Err() != nil:
		return status.Errorf(status.FromContextError(ctx.Err()).Code(), "%v while waiting for a usable etcd member: %v", ctx.Err(), p.View())
	}
	return nil
}

// failFast returns the error for a call that should not wait.
func (p *Pool) failFast(v *View, r Route) error {
	switch unusable := p.unusable.Load(); {
	case unusable != nil:
		return status.Errorf(codes.InvalidArgument, "outrigger: %v", *unusable)
	case r.Resuming:
	case v.failsTLS():
		// Not Unavailable, on which clientv3 would try again for ever.
		return status.Errorf(codes.FailedPrecondition, "outrigger: TLS verification fails on every endpoint: %v", v)
	case v.all(health.Learner):
		return rpctypes.ErrGRPCNotSupportedForLearner
	case r.FailFast && v.all(health.Unreachable):
		return status.Errorf(codes.Unavailable, "outrigger: no usable etcd member: %v", v)
	}
	return nil
}

// RefusedByAll reports whether err is a refusal that every member would give: that of a learner,
// or that of a member with no leader to a caller who requires one.
func (p *Pool) RefusedByAll(ctx context.Context, need rpc.Need, err error) bool {
	if rpc.Is(err, rpctypes.ErrGRPCNoLeader) {
		return p.View().Leaderless && rpc.RequiresLeader(ctx)
	}
	return rpc.Is(err, rpctypes.ErrGRPCNotSupportedForLearner) && (need == rpc.NeedNamed && p.Len() == 1 || p.View().all(health.Learner))
}
