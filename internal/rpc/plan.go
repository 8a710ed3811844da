package rpc

import pb "go.etcd.io/etcd/api/v3/etcdserverpb"

// Need is what a call requires of the member that serves it.
type Need uint8

const (
	// NeedRead needs a member that reaches a quorum.
	NeedRead Need = iota
	// NeedLocalRead prefers such a member, but any that answers will do.
	NeedLocalRead
	// NeedWrite needs quorum to be proven. It waits in the client while the leader is in doubt.
	NeedWrite
	// NeedLeader is a write that only the leader takes.
	NeedLeader
	// NeedStream is a watch. It keeps to one member, and needs no quorum once that is lost.
	NeedStream
	// NeedNamed is about one member, which the caller chose by dialing it alone. Health plays
	// no part. Among several members it goes to the leader.
	NeedNamed
	// Needs is their number.
	Needs
)

// Resend says whether a write may be sent again although an attempt's outcome is unknown.
type Resend uint8

const (
	// Never is the rule for most writes.
	Never Resend = iota
	// AfterLoss writes cannot apply twice, but a repeat may leave the outcome unknown.
	// The first attempt is therefore waited for as long as a plain write.
	AfterLoss
	// Freely is for writes whose repeat always tells the outcome.
	Freely
)

// Plan is a method's rule, applied to one request.
type Plan struct {
	Shape
	Kind   Kind
	Need   Need
	Resend Resend
	// ProvesQuorum is whether success shows that the member reached a quorum.
	ProvesQuorum bool
	// Typed is whether the request has the method's own type, and was looked into. Another
	// service may take etcd's messages, and do something else with them.
	Typed bool
}

// Repeatable reports whether the request changes nothing more if it runs twice.
func (p *Plan) Repeatable() bool {
	return p.Kind == Read || p.Kind == Repeatable || p.Kind == MemberRead || p.Kind == Restarted
}

// PlanFor returns the plan for a request, which is nil if it is not known.
func PlanFor(method string, req any) Plan {
	m, _ := Lookup(method)
	p := planKind(m.Kind)
	if m.refine != nil {
		if refined, ok := m.refine(req); ok {
			p = refined
			p.Typed = true
		}
	}
	p.Method = m
	return p
}

func by[Req any](plan func(*Req) Plan) func(any) (Plan, bool) {
	return func(req any) (Plan, bool) {
		if own, ok := req.(*Req); ok {
			return plan(own), true
		}
		return Plan{}, false
	}
}

func planKind(kind Kind) Plan {
	p := Plan{Kind: kind, Class: Other, Need: NeedWrite}
	switch kind {
	case Read:
		p.Need = NeedRead
	case Resumed, Restarted:
		p.Need = NeedLocalRead
	case MemberRead, MemberWrite:
		p.Need = NeedNamed
	case Write, Repeatable, Composite:
	}
	return p
}

func planRead(linearizable, ranges bool, size int) Plan {
	p := Plan{Kind: Read, Need: NeedLocalRead, Class: LocalRead, Size: size, ProvesQuorum: linearizable}
	if linearizable {
		p.Need, p.Class = NeedRead, SmallRead
	}
	if ranges {
		p.Class = BulkRead
	}
	return p
}

// bulkBytes is the request size from which a write's duration depends on its size.
const bulkBytes = 64 << 10

func planWrite(resend Resend, ranges bool, size int) Plan {
	p := Plan{Kind: Write, Need: NeedWrite, Resend: resend, Class: SmallWrite, Size: size, ProvesQuorum: true}
	if ranges || size >= bulkBytes {
		p.Class = BulkWrite
	}
	return p
}

func planRange(r *pb.RangeRequest) Plan {
	return planRead(!r.GetSerializable(), len(r.GetRangeEnd()) > 0, len(r.GetKey()))
}

func planRangeStream(r *pb.RangeRequest) Plan {
	p := planKind(Restarted)
	p.Need = planRange(r).Need
	return p
}

func planPut(r *pb.PutRequest) Plan {
	return planWrite(Never, false, len(r.GetKey())+len(r.GetValue()))
}

func planDelete(r *pb.DeleteRangeRequest) Plan {
	return planWrite(Never, len(r.GetRangeEnd()) > 0, len(r.GetKey()))
}

func planTxn(r *pb.TxnRequest) Plan {
	switch s := summarize(r); {
	case !s.writes:
		return planRead(s.linearizable, s.ranges, s.bytes)
	case guarded(r):
		return planWrite(AfterLoss, s.ranges, s.bytes)
	default:
		return planWrite(Never, s.ranges, s.bytes)
	}
}

func planCompact(r *pb.CompactionRequest) Plan {
	if r.GetPhysical() { // a repeat would not wait for the first to finish
		return planKind(Write)
	}
	return planWrite(Freely, true, 0)
}

func planGrant(r *pb.LeaseGrantRequest) Plan {
	if r.GetID() != 0 { // others may know this ID: a repeat could revive a lease that they revoked
		return planWrite(Never, false, 0)
	}
	return planWrite(Freely, false, 0)
}

func planRevoke(*pb.LeaseRevokeRequest) Plan { return planWrite(Freely, false, 0) }

func planLeases(*pb.LeaseLeasesRequest) Plan { return planRead(false, true, 0) }

func planMemberList(r *pb.MemberListRequest) Plan {
	if r.GetLinearizable() {
		return planKind(Read)
	}
	return planRead(false, false, 0)
}

func planMoveLeader(*pb.MoveLeaderRequest) Plan {
	return Plan{Kind: Write, Need: NeedLeader, Class: Other}
}

func planAlarm(r *pb.AlarmRequest) Plan {
	if r.GetAction() == pb.AlarmRequest_GET {
		return Plan{Kind: Repeatable, Need: NeedWrite, Class: SmallWrite, ProvesQuorum: true}
	}
	return planKind(Write)
}

func planDowngrade(r *pb.DowngradeRequest) Plan {
	if r.GetAction() == pb.DowngradeRequest_VALIDATE {
		return planKind(Repeatable)
	}
	return planKind(Write)
}

func planAuthenticate(*pb.AuthenticateRequest) Plan {
	return Plan{Kind: Repeatable, Need: NeedRead, Class: Other}
}
