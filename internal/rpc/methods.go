// Package rpc is what the library knows of etcd's API: the one table of methods and the one
// table of errors. Unary calls, streams, the balancer, the proxy and the manual all read them.
package rpc

import pb "go.etcd.io/etcd/api/v3/etcdserverpb"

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

// Trait is a fact about a method that its [Kind] does not give.
type Trait uint8

const (
	// Finite streams end by themselves.
	Finite Trait = 1 << iota
	// Paddable writes do nothing if the request is all padding, so a probe can take their shape.
	Paddable
	// Anonymous calls carry no auth token.
	Anonymous
	// RetriedByServer marks a [Composite] whose only early step is a try that ends with "no leader".
	RetriedByServer
	// RetriedByClientv3 writes are sent again by clientv3 on any Unavailable.
	RetriedByClientv3
	// Reentrant marks a [Composite] that may follow an attempt which has ended. Any other
	// is one step as far as tokens go.
	Reentrant
	// HidesRefusals streams end without an error if their token is refused.
	HidesRefusals
)

// Method is the rule for one RPC.
type Method struct {
	// Name is the full gRPC method name.
	Name   string
	Kind   Kind
	traits Trait
	// refine, if set, plans for a request of the method's own type.
	refine func(req any) (Plan, bool)
	// Note gives the reason, or the requests that are of another kind.
	Note string
}

// Has reports whether the method has a trait.
func (m *Method) Has(t Trait) bool { return m.traits&t != 0 }

// Methods returns the rule for every RPC that etcd serves.
func Methods() []Method {
	const lock, election = "/v3lockpb.Lock/", "/v3electionpb.Election/"
	const undoes = "A repeat fails, or undoes another administrator's change."
	const cancelledWaiter = "A cancelled waiter deletes its key, perhaps after a repeat with the same lease has won."
	return []Method{
		{pb.KV_Range_FullMethodName, Read, 0, by(planRange), "A serializable one needs no quorum."},
		{pb.KV_RangeStream_FullMethodName, Restarted, Finite, by(planRangeStream), "The revision comes only in the last message."},
		{pb.KV_Put_FullMethodName, Write, Paddable, by(planPut), "A repeat makes a new revision, and can undo another client's write."},
		{pb.KV_DeleteRange_FullMethodName, Write, Paddable, by(planDelete), "A repeat can delete what was written in between."},
		{pb.KV_Txn_FullMethodName, Write, Paddable, by(planTxn), "One that only reads is a read. One guarded by a mod revision that it changes may be repeated; if the repeat's comparison fails, the outcome is unknown."},
		{pb.KV_Compact_FullMethodName, Write, 0, by(planCompact), "May be repeated, unless physical. A repeat that fails as already compacted has succeeded."},
		{pb.Watch_Watch_FullMethodName, Resumed, 0, nil, "Each watch resumes from its own cursor."},
		{pb.Lease_LeaseGrant_FullMethodName, Write, RetriedByClientv3, by(planGrant), "May be repeated if the client chose the ID at random. A repeat that fails as existing has succeeded."},
		{pb.Lease_LeaseRevoke_FullMethodName, Write, RetriedByClientv3, by(planRevoke), "May be repeated. A repeat that fails as not found has succeeded."},
		{pb.Lease_LeaseKeepAlive_FullMethodName, Resumed, 0, nil, "Unanswered renewals are sent again."},
		{pb.Lease_LeaseTimeToLive_FullMethodName, Read, 0, nil, ""},
		{pb.Lease_LeaseLeases_FullMethodName, Read, 0, by(planLeases), "Needs no quorum."},
		{pb.Cluster_MemberList_FullMethodName, Read, 0, by(planMemberList), "A serializable one needs no quorum."},
		{pb.Cluster_MemberAdd_FullMethodName, Write, 0, nil, undoes},
		{pb.Cluster_MemberRemove_FullMethodName, Write, 0, nil, undoes},
		{pb.Cluster_MemberUpdate_FullMethodName, Write, 0, nil, undoes},
		{pb.Cluster_MemberPromote_FullMethodName, Composite, RetriedByServer, nil, "The server forwards and retries it."},
		{pb.Maintenance_Alarm_FullMethodName, Write, RetriedByClientv3, by(planAlarm), "GET is repeatable."},
		{pb.Maintenance_Status_FullMethodName, MemberRead, 0, nil, ""},
		{pb.Maintenance_Hash_FullMethodName, MemberRead, 0, nil, ""},
		{pb.Maintenance_HashKV_FullMethodName, MemberRead, 0, nil, ""},
		{pb.Maintenance_Defragment_FullMethodName, MemberWrite, 0, nil, "Costly, and it ignores cancellation."},
		{pb.Maintenance_Snapshot_FullMethodName, Restarted, Finite, nil, "Two snapshots cannot be spliced."},
		{pb.Maintenance_MoveLeader_FullMethodName, Write, RetriedByClientv3, by(planMoveLeader), "Only the leader takes it."},
		{pb.Maintenance_Downgrade_FullMethodName, Write, 0, by(planDowngrade), "VALIDATE is repeatable."},
		{pb.Auth_Authenticate_FullMethodName, Repeatable, Anonymous, by(planAuthenticate), "Any member with a quorum takes it, which spreads the cost of hashing."},
		{pb.Auth_AuthStatus_FullMethodName, Repeatable, 0, nil, ""},
		{pb.Auth_UserGet_FullMethodName, Repeatable, 0, nil, ""},
		{pb.Auth_UserList_FullMethodName, Repeatable, 0, nil, ""},
		{pb.Auth_RoleGet_FullMethodName, Repeatable, 0, nil, ""},
		{pb.Auth_RoleList_FullMethodName, Repeatable, 0, nil, ""},
		{pb.Auth_AuthEnable_FullMethodName, Write, 0, nil, undoes},
		{pb.Auth_AuthDisable_FullMethodName, Write, 0, nil, undoes},
		{pb.Auth_UserAdd_FullMethodName, Write, 0, nil, undoes},
		{pb.Auth_UserDelete_FullMethodName, Write, 0, nil, undoes},
		{pb.Auth_UserChangePassword_FullMethodName, Write, 0, nil, undoes},
		{pb.Auth_UserGrantRole_FullMethodName, Write, 0, nil, undoes},
		{pb.Auth_UserRevokeRole_FullMethodName, Write, 0, nil, undoes},
		{pb.Auth_RoleAdd_FullMethodName, Write, 0, nil, undoes},
		{pb.Auth_RoleDelete_FullMethodName, Write, 0, nil, undoes},
		{pb.Auth_RoleGrantPermission_FullMethodName, Write, 0, nil, undoes},
		{pb.Auth_RoleRevokePermission_FullMethodName, Write, 0, nil, undoes},
		{lock + "Lock", Composite, Reentrant, nil, cancelledWaiter},
		{lock + "Unlock", Composite, 0, nil, "A late one can release a later hold."},
		{election + "Campaign", Composite, Reentrant, nil, cancelledWaiter},
		{election + "Proclaim", Composite, 0, nil, "A repeat can overwrite a newer value."},
		{election + "Resign", Repeatable, 0, nil, "Guarded by the key's create revision."},
		{election + "Leader", Read, 0, nil, ""},
		{election + "Observe", Restarted, HidesRefusals, nil, "It ends with no error and no message if its token is refused."},
		{"/grpc.health.v1.Health/Check", MemberRead, 0, nil, ""},
		{"/grpc.health.v1.Health/List", MemberRead, 0, nil, ""},
		{"/grpc.health.v1.Health/Watch", Restarted, 0, nil, ""},
	}
}

var byName = func() map[string]*Method {
	methods := map[string]*Method{}
	for _, m := range Methods() {
		methods[m.Name] = &m
	}
	return methods
}()

// Lookup returns the rule for a method. One that is not in the table is a [Write].
func Lookup(name string) (m *Method, listed bool) {
	m, listed = byName[name]
	if !listed {
		m = &Method{Name: name}
	}
	return m, listed
}
