package retry

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
)

// Kind says how a method may be repeated.
type Kind uint8

const (
	// Write is sent again only on proof that it did not run.
	Write Kind = iota
	// Read changes nothing. It is retried, and hedged on another member.
	Read
	// Repeatable goes through Raft like a write, but a second run does no harm.
	Repeatable
	// MemberRead is retried, on the member that the caller named.
	MemberRead
	// MemberWrite goes to the member that the caller named, at most once.
	MemberWrite
	// Composite runs several steps on the server, so most errors do not prove that none ran.
	// It is never given up: the server may finish it, or undo it, long after a cancellation.
	Composite
	// Resumed is a stream that moves to another member without a break.
	Resumed
	// Restarted is a stream that fails over until its first message arrives.
	Restarted
)

func (k Kind) String() string {
	return [...]string{"write", "read", "repeatable", "member read", "member write", "composite", "resumed stream", "restarted stream"}[k]
}

// Method is the rule for one RPC.
type Method struct {
	// Name is the full gRPC method name.
	Name string
	Kind Kind
	// Note gives the reason, or the requests that are of another kind.
	Note string
}

// Methods returns the rule for every RPC that etcd serves. Any other is a [Write].
func Methods() []Method {
	const lock, election = "/v3lockpb.Lock/", "/v3electionpb.Election/"
	const undoes = "A repeat fails, or undoes another administrator's change."
	const cancelledWaiter = "A cancelled waiter deletes its key, perhaps after a repeat with the same lease has won."
	return []Method{
		{pb.KV_Range_FullMethodName, Read, "A serializable one needs no quorum."},
		{pb.KV_RangeStream_FullMethodName, Restarted, "The revision comes only in the last message."},
		{pb.KV_Put_FullMethodName, Write, "A repeat makes a new revision, and can undo another client's write."},
		{pb.KV_DeleteRange_FullMethodName, Write, "A repeat can delete what was written in between."},
		{pb.KV_Txn_FullMethodName, Write, "One that only reads is a read. One guarded by a mod revision that it changes may be repeated; if the repeat's comparison fails, the outcome is unknown."},
		{pb.KV_Compact_FullMethodName, Write, "May be repeated, unless physical. A repeat that fails as already compacted has succeeded."},
		{pb.Watch_Watch_FullMethodName, Resumed, "Each watch resumes from its own cursor."},
		{pb.Lease_LeaseGrant_FullMethodName, Write, "May be repeated if the client chose the ID at random. A repeat that fails as existing has succeeded."},
		{pb.Lease_LeaseRevoke_FullMethodName, Write, "May be repeated. A repeat that fails as not found has succeeded."},
		{pb.Lease_LeaseKeepAlive_FullMethodName, Resumed, "Unanswered renewals are sent again."},
		{pb.Lease_LeaseTimeToLive_FullMethodName, Read, ""},
		{pb.Lease_LeaseLeases_FullMethodName, Read, "Needs no quorum."},
		{pb.Cluster_MemberList_FullMethodName, Read, "A serializable one needs no quorum."},
		{pb.Cluster_MemberAdd_FullMethodName, Write, undoes},
		{pb.Cluster_MemberRemove_FullMethodName, Write, undoes},
		{pb.Cluster_MemberUpdate_FullMethodName, Write, undoes},
		{pb.Cluster_MemberPromote_FullMethodName, Composite, "The server forwards and retries it."},
		{pb.Maintenance_Alarm_FullMethodName, Write, "GET is repeatable."},
		{pb.Maintenance_Status_FullMethodName, MemberRead, ""},
		{pb.Maintenance_Hash_FullMethodName, MemberRead, ""},
		{pb.Maintenance_HashKV_FullMethodName, MemberRead, ""},
		{pb.Maintenance_Defragment_FullMethodName, MemberWrite, "Costly, and it ignores cancellation."},
		{pb.Maintenance_Snapshot_FullMethodName, Restarted, "Two snapshots cannot be spliced."},
		{pb.Maintenance_MoveLeader_FullMethodName, Write, "Only the leader takes it."},
		{pb.Maintenance_Downgrade_FullMethodName, Write, "VALIDATE is repeatable."},
		{pb.Auth_Authenticate_FullMethodName, Repeatable, ""},
		{pb.Auth_AuthStatus_FullMethodName, Repeatable, ""},
		{pb.Auth_UserGet_FullMethodName, Repeatable, ""},
		{pb.Auth_UserList_FullMethodName, Repeatable, ""},
		{pb.Auth_RoleGet_FullMethodName, Repeatable, ""},
		{pb.Auth_RoleList_FullMethodName, Repeatable, ""},
		{pb.Auth_AuthEnable_FullMethodName, Write, undoes},
		{pb.Auth_AuthDisable_FullMethodName, Write, undoes},
		{pb.Auth_UserAdd_FullMethodName, Write, undoes},
		{pb.Auth_UserDelete_FullMethodName, Write, undoes},
		{pb.Auth_UserChangePassword_FullMethodName, Write, undoes},
		{pb.Auth_UserGrantRole_FullMethodName, Write, undoes},
		{pb.Auth_UserRevokeRole_FullMethodName, Write, undoes},
		{pb.Auth_RoleAdd_FullMethodName, Write, undoes},
		{pb.Auth_RoleDelete_FullMethodName, Write, undoes},
		{pb.Auth_RoleGrantPermission_FullMethodName, Write, undoes},
		{pb.Auth_RoleRevokePermission_FullMethodName, Write, undoes},
		{lock + "Lock", Composite, cancelledWaiter},
		{lock + "Unlock", Composite, "A late one can release a later hold."},
		{election + "Campaign", Composite, cancelledWaiter},
		{election + "Proclaim", Composite, "A repeat can overwrite a newer value."},
		{election + "Resign", Repeatable, "Guarded by the key's create revision."},
		{election + "Leader", Read, ""},
		{election + "Observe", Restarted, ""},
		{"/grpc.health.v1.Health/Check", MemberRead, ""},
		{"/grpc.health.v1.Health/Watch", Restarted, ""},
	}
}

var kindByMethod = func() map[string]Kind {
	kinds := map[string]Kind{}
	for _, m := range Methods() {
		kinds[m.Name] = m.Kind
	}
	return kinds
}()

// bulkBytes is the request size from which a write's duration depends on its size.
const bulkBytes = 64 << 10

// plan is a method's rule, applied to one request.
type plan struct {
	kind  Kind
	need  balancer.Need
	class health.Class
	// size is about that of the request, in bytes.
	size int
	// provesQuorum is whether success shows that the member reached a quorum.
	provesQuorum bool
	resend       resend
}

// dispensable reports whether nothing is lost by giving up an attempt for another.
func (p plan) dispensable() bool { return p.repeatable() || p.resend == freely }

func (p plan) repeatable() bool {
	return p.kind == Read || p.kind == Repeatable || p.kind == MemberRead || p.kind == Restarted
}

// IsWrite reports whether a request could change something if it ran twice.
func IsWrite(method string, req any) bool { return !planFor(method, req).repeatable() }

// NeedOf returns what a request requires of the member that serves it.
func NeedOf(method string, req any) balancer.Need { return planFor(method, req).need }

// TakesOneRequest reports whether etcd is known to read a single request for the method.
func TakesOneRequest(method string) bool {
	kind, listed := kindByMethod[method]
	return listed && kind != Resumed
}

// typed returns req if it is the method's own request, and nil otherwise. Another
// service may take etcd's messages, and do something else with them.
func typed(method string, req any) any {
	var own string
	switch req.(type) {
	case *pb.RangeRequest:
		own = pb.KV_Range_FullMethodName
	case *pb.PutRequest:
		own = pb.KV_Put_FullMethodName
	case *pb.DeleteRangeRequest:
		own = pb.KV_DeleteRange_FullMethodName
	case *pb.TxnRequest:
		own = pb.KV_Txn_FullMethodName
	case *pb.CompactionRequest:
		own = pb.KV_Compact_FullMethodName
	case *pb.LeaseGrantRequest:
		own = pb.Lease_LeaseGrant_FullMethodName
	case *pb.LeaseRevokeRequest:
		own = pb.Lease_LeaseRevoke_FullMethodName
	case *pb.LeaseLeasesRequest:
		own = pb.Lease_LeaseLeases_FullMethodName
	case *pb.MemberListRequest:
		own = pb.Cluster_MemberList_FullMethodName
	case *pb.MoveLeaderRequest:
		own = pb.Maintenance_MoveLeader_FullMethodName
	case *pb.AlarmRequest:
		own = pb.Maintenance_Alarm_FullMethodName
	case *pb.DowngradeRequest:
		own = pb.Maintenance_Downgrade_FullMethodName
	}
	if method != own {
		return nil
	}
	return req
}

func planFor(method string, req any) plan {
	switch r := typed(method, req).(type) {
	case *pb.RangeRequest:
		return readPlan(!r.GetSerializable(), len(r.GetRangeEnd()) > 0, len(r.GetKey()))
	case *pb.PutRequest:
		return writePlan(Write, false, len(r.GetKey())+len(r.GetValue()))
	case *pb.DeleteRangeRequest:
		return writePlan(Write, len(r.GetRangeEnd()) > 0, len(r.GetKey()))
	case *pb.TxnRequest:
		return txnPlan(r)
	case *pb.LeaseGrantRequest, *pb.LeaseRevokeRequest:
		return writePlan(Write, false, 0)
	case *pb.CompactionRequest:
		if !r.GetPhysical() {
			return writePlan(Write, true, 0)
		}
	case *pb.LeaseLeasesRequest:
		return readPlan(false, true, 0)
	case *pb.MemberListRequest:
		if !r.GetLinearizable() {
			return readPlan(false, false, 0)
		}
	case *pb.MoveLeaderRequest:
		return plan{kind: Write, need: balancer.Leader, class: health.Other}
	case *pb.AlarmRequest:
		if r.GetAction() == pb.AlarmRequest_GET {
			return writePlan(Repeatable, false, 0)
		}
	case *pb.DowngradeRequest:
		if r.GetAction() == pb.DowngradeRequest_VALIDATE {
			return plan{kind: Repeatable, need: balancer.Write, class: health.Other}
		}
	}
	switch kind := kindByMethod[method]; kind {
	case Read:
		return plan{kind: kind, need: balancer.Read, class: health.Other}
	case Restarted:
		return plan{kind: kind, need: balancer.LocalRead, class: health.Other}
	case MemberRead, MemberWrite:
		return plan{kind: kind, need: balancer.Named, class: health.Other}
	default:
		return plan{kind: kind, need: balancer.Write, class: health.Other}
	}
}

func readPlan(linearizable, ranges bool, size int) plan {
	p := plan{kind: Read, need: balancer.LocalRead, class: health.LocalRead, size: size, provesQuorum: linearizable}
	if linearizable {
		p.need, p.class = balancer.Read, health.SmallRead
	}
	if ranges {
		p.class = health.BulkRead
	}
	return p
}

func writePlan(kind Kind, ranges bool, size int) plan {
	p := plan{kind: kind, need: balancer.Write, class: health.SmallWrite, size: size, provesQuorum: true}
	if ranges || size >= bulkBytes {
		p.class = health.BulkWrite
	}
	return p
}

func txnPlan(r *pb.TxnRequest) plan {
	var s txnShape
	s.add(r)
	if s.writes {
		return writePlan(Write, s.ranges, s.bytes)
	}
	return readPlan(s.linearizable, s.ranges, s.bytes)
}

// txnShape sums up the operations in both branches of a Txn, nested ones included.
type txnShape struct {
	writes, ranges, linearizable bool
	bytes                        int
}

func (s *txnShape) add(r *pb.TxnRequest) {
	for _, branch := range [][]*pb.RequestOp{r.GetSuccess(), r.GetFailure()} {
		for _, op := range branch {
			switch op := op.GetRequest().(type) {
			case *pb.RequestOp_RequestRange:
				s.ranges = s.ranges || len(op.RequestRange.GetRangeEnd()) > 0
				s.bytes += len(op.RequestRange.GetKey())
				s.linearizable = s.linearizable || !op.RequestRange.GetSerializable()
			case *pb.RequestOp_RequestTxn:
				s.linearizable = true // etcd sends any nested Txn through Raft
				s.add(op.RequestTxn)
			case *pb.RequestOp_RequestPut:
				s.writes = true
				s.bytes += len(op.RequestPut.GetKey()) + len(op.RequestPut.GetValue())
			case *pb.RequestOp_RequestDeleteRange:
				s.writes = true
				s.ranges = s.ranges || len(op.RequestDeleteRange.GetRangeEnd()) > 0
			default:
				s.writes = true
			}
		}
	}
}
