package tests

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"reflect"
	"regexp"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/outrigger/outrigger/tests/lockservice"
)

// transcript calls a client's methods by name, and notes what they return.
type transcript struct {
	cli    *clientv3.Client
	ctx    context.Context
	steps  []transcriptStep
	called map[string]bool
	// progress is whether the server takes watches and answers progress requests.
	progress bool
}

type transcriptStep struct {
	what, result string
	err          error
}

// volatile matches what differs between any two clusters.
var volatile = regexp.MustCompile(`"(cluster_id|member_id|leader|ID|id|TTL|ttl|dbSize\w*|raftIndex|raftAppliedIndex|storageVersion|hash|token|raft_term|raftTerm)":[^,}]*|:\d{4,5}\b`)

func (tr *transcript) note(what string, result any, err error) {
	tr.steps = append(tr.steps, transcriptStep{what, volatile.ReplaceAllString(string(must(json.Marshal(result))), "$1"), err})
}

func (tr *transcript) invoke(method string, args ...any) []reflect.Value {
	tr.called[method] = true
	f := reflect.ValueOf(tr.cli).MethodByName(method)
	var in []reflect.Value
	if f.Type().NumIn() > 0 && f.Type().In(0) == reflect.TypeFor[context.Context]() {
		in = append(in, reflect.ValueOf(tr.ctx))
	}
	for _, arg := range args {
		v := reflect.ValueOf(arg)
		if n, ok := arg.(int); ok {
			v = reflect.ValueOf(n).Convert(f.Type().In(len(in)))
		}
		in = append(in, v)
	}
	return f.Call(in)
}

// call notes a method's result and error, and returns the result.
func (tr *transcript) call(method string, args ...any) (result any) {
	var err error
	for _, out := range tr.invoke(method, args...) {
		if out.Type() == reflect.TypeFor[error]() {
			err, _ = out.Interface().(error)
		} else {
			result = out.Interface()
		}
	}
	tr.note(fmt.Sprintf("%s %.60s", method, strings.TrimSpace(fmt.Sprintln(args...))), tr.drain(result), err)
	return result
}

// drain turns a stream into something that can be compared.
func (tr *transcript) drain(result any) any {
	switch r := result.(type) {
	case io.ReadCloser:
		data, err := io.ReadAll(r)
		tr.note("the snapshot", len(data) > 0, err)
		return nil
	case *clientv3.SnapshotResponse:
		if r == nil {
			return nil
		}
		return tr.drain(r.Snapshot)
	case clientv3.GetStreamChan:
		if r == nil {
			return nil
		}
		resp, err := clientv3.GetStreamToGetResponse(r)
		tr.note("the stream", resp, err)
		return nil
	case <-chan *clientv3.LeaseKeepAliveResponse:
		return <-r
	case clientv3.WatchChan:
		tr.next(r)
		return nil
	case clientv3.OpResponse:
		return []any{r.Get(), r.Put(), r.Del(), r.Txn()}
	}
	return result
}

func (tr *transcript) next(watch clientv3.WatchChan) {
	resp, open := <-watch
	tr.note("a watch reply", []any{open, resp.Header, resp.Events, resp.Created, resp.Canceled, resp.CompactRevision}, resp.Err())
}

func (tr *transcript) commit(ifs []clientv3.Cmp, then ...clientv3.Op) {
	txn, _ := tr.invoke("Txn")[0].Interface().(clientv3.Txn)
	resp, err := txn.If(ifs...).Then(then...).Else(clientv3.OpGet("a")).Commit()
	tr.note("Txn", resp, err)
}

func (tr *transcript) keys() {
	prefix := clientv3.WithPrefix()
	tr.call("Put", "a", "1")
	tr.call("Put", "a", "2", clientv3.WithPrevKV())
	tr.call("Put", "ab", "3")
	tr.call("Put", "", "no key")
	tr.call("Put", "missing", "", clientv3.WithIgnoreValue())
	tr.call("Put", "a", "v", clientv3.WithIgnoreValue())
	tr.call("Put", "a", "v", clientv3.WithLease(404))
	tr.call("Put", "a", strings.Repeat("x", 1700<<10))
	tr.call("Put", "a", strings.Repeat("x", 3<<20))
	for _, method := range []string{"Get", "GetStream"} {
		tr.call(method, "a")
		tr.call(method, "a", prefix, clientv3.WithLimit(1), clientv3.WithSerializable())
		tr.call(method, "a", prefix, clientv3.WithSort(clientv3.SortByValue, clientv3.SortDescend))
		tr.call(method, "a", clientv3.WithRev(2))
		tr.call(method, "a", clientv3.WithRev(999))
		tr.call(method, "")
	}
	tr.call("Do", clientv3.OpGet("a", prefix, clientv3.WithCountOnly()))
	tr.commit([]clientv3.Cmp{clientv3.Compare(clientv3.ModRevision("a"), "=", 3)}, clientv3.OpPut("a", "4"), clientv3.OpGet("a"))
	tr.commit([]clientv3.Cmp{clientv3.Compare(clientv3.ModRevision("a"), "=", 3)}, clientv3.OpPut("a", "5"))
	tr.commit(nil, clientv3.OpPut("a", "6"), clientv3.OpPut("a", "7"))
	tr.commit(nil, clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpGet("ab")}, nil))
	var many []clientv3.Op
	for i := range 129 {
		many = append(many, clientv3.OpPut(fmt.Sprint(i), ""))
	}
	tr.commit(nil, many...)
	tr.call("Delete", "ab", clientv3.WithPrevKV())
	tr.call("Delete", "")
	tr.call("Compact", 4, clientv3.WithCompactPhysical())
	tr.call("Compact", 4)
	tr.call("Compact", 999)
	tr.call("Get", "a", clientv3.WithRev(2))
}

func (tr *transcript) streams() {
	watch, _ := tr.call("Watch", "a", clientv3.WithCreatedNotify(), clientv3.WithPrevKV()).(clientv3.WatchChan)
	tr.call("Put", "a", "watched")
	tr.next(watch)
	if tr.progress {
		tr.call("RequestProgress")
		tr.next(watch)
	}
	tr.call("Watch", "a", clientv3.WithRev(5))
	tr.call("Watch", "a", clientv3.WithRev(2))
	tr.call("Watch", "a", clientv3.WithRev(-1))
	tr.call("Watch", "z", clientv3.WithRange("a"))

	lease := tr.grant()
	tr.call("Grant", clientv3.MaxLeaseTTL+1)
	for _, id := range []clientv3.LeaseID{lease, 404} {
		for _, method := range []string{"KeepAliveOnce", "KeepAlive", "TimeToLive", "Revoke"} {
			result := tr.call(method, id)
			if r, ok := result.(*clientv3.LeaseTimeToLiveResponse); ok && r != nil {
				tr.note("granted", r.GrantedTTL, nil)
			}
		}
	}
	tr.call("Leases")
}

func (tr *transcript) grant() (id clientv3.LeaseID) {
	resp, err := tr.cli.Grant(tr.ctx, 100)
	if err == nil {
		id = resp.ID
	}
	tr.note("Grant", id > 0, err)
	return id
}

// services calls what clientv3 has no method for. It notes only errors, since the replies hold lease IDs.
func (tr *transcript) services() {
	conn, lease := tr.cli.ActiveConnection(), tr.grant()
	invoke := func(method string, fields ...[]byte) []byte {
		req, reply := &emptypb.Empty{}, &pb.DefragmentResponse{}
		req.ProtoReflect().SetUnknown(slices.Concat(fields...))
		tr.note(method, nil, conn.Invoke(tr.ctx, method, req, reply))
		_, _, tag := protowire.ConsumeTag(reply.ProtoReflect().GetUnknown())
		second, _ := protowire.ConsumeBytes(reply.ProtoReflect().GetUnknown()[max(tag, 0):])
		return second
	}
	first := func(value []byte) []byte {
		return protowire.AppendBytes(protowire.AppendTag(nil, 1, protowire.BytesType), value)
	}
	name, withLease := first([]byte("a-name")), protowire.AppendVarint(protowire.AppendTag(nil, 2, protowire.VarintType), uint64(lease))

	invoke(lockservice.UnlockMethod, first(invoke(lockservice.LockMethod, name, withLease)))
	invoke("/v3electionpb.Election/Leader", name)
	leader := first(invoke(lockservice.CampaignMethod, name, withLease))
	invoke("/v3electionpb.Election/Leader", name)
	tr.note("Observe", nil, observe(tr.ctx, conn, "a-name"))
	for _, method := range []string{"Proclaim", "Resign", "Proclaim"} {
		invoke("/v3electionpb.Election/"+method, leader)
	}
	for _, method := range []string{pb.Maintenance_Hash_FullMethodName, healthpb.Health_Check_FullMethodName, healthpb.Health_List_FullMethodName} {
		invoke(method)
	}
	tr.note("Health/Watch", nil, firstReply(tr.ctx, conn, healthpb.Health_Watch_FullMethodName, &emptypb.Empty{}))
}

// observe waits for an election's leader.
func observe(ctx context.Context, conn *grpc.ClientConn, name string) error {
	req := &pb.RangeRequest{Key: []byte(name)} // the name is the first field too
	return firstReply(ctx, conn, "/v3electionpb.Election/Observe", req)
}

func firstReply(ctx context.Context, conn *grpc.ClientConn, method string, req any) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, method)
	if err != nil {
		return err
	}
	if err := stream.SendMsg(req); err != nil && err != io.EOF {
		return err
	}
	return cmp.Or(stream.CloseSend(), stream.RecvMsg(&emptypb.Empty{}))
}

func (tr *transcript) maintenance(self uint64, endpoint string) {
	tr.call("MemberList")
	tr.call("MemberList", clientv3.WithSerializable())
	tr.call("MemberAdd", []string{"not a URL"})
	tr.call("MemberRemove", 404)
	tr.call("MemberUpdate", 404, []string{"http://127.0.0.1:1"})
	tr.call("MemberPromote", 404)
	tr.call("MemberPromote", self)
	tr.call("MoveLeader", self)
	tr.call("MoveLeader", 404)
	tr.call("Downgrade", clientv3.DowngradeValidate, "nonsense")
	tr.call("Downgrade", clientv3.DowngradeEnable, "1.0.0")
	tr.call("AlarmList")
	tr.call("AlarmDisarm", &clientv3.AlarmMember{})
	tr.call("Status", endpoint)
	tr.call("HashKV", endpoint, 0)
	tr.call("HashKV", endpoint, 999)
	tr.call("Defragment", endpoint)
	tr.call("Sync")
	tr.call("SetEndpoints", endpoint)
	tr.call("Endpoints")
	out := tr.invoke("MemberAddAsLearner", []string{"http://127.0.0.1:1"})
	added, _ := out[0].Interface().(*clientv3.MemberAddResponse)
	err, _ := out[1].Interface().(error)
	if err != nil {
		tr.note("MemberAddAsLearner", nil, err)
		return
	}
	tr.note("MemberAddAsLearner", []any{added.Member, len(added.Members)}, nil)
	tr.call("MemberPromote", added.Member.ID)
	tr.call("MemberRemove", added.Member.ID)
}

func (tr *transcript) snapshots() {
	tr.ctx = metadata.NewOutgoingContext(tr.ctx, nil) // clientv3 hangs on one that requires a leader
	tr.call("Snapshot")
	tr.call("SnapshotWithVersion")
}

func (tr *transcript) auth() {
	tr.call("AuthEnable")
	tr.call("Authenticate", "root", "pw")
	for range 2 { // the second round meets what the first has done
		tr.call("RoleAdd", "root")
		tr.call("UserAdd", "root", "pw")
		tr.call("UserAddWithOptions", "bare", "", &clientv3.UserAddOptions{NoPassword: true})
		tr.call("UserGrantRole", "bare", "root")
		tr.call("RoleAdd", "")
		tr.call("UserAdd", "", "pw")
	}
	tr.call("RoleAdd", "reader")
	tr.call("RoleGrantPermission", "reader", "a", "b", clientv3.PermissionType(clientv3.PermRead))
	tr.call("RoleGrantPermission", "reader", "b", "a", clientv3.PermissionType(clientv3.PermRead))
	tr.call("UserChangePassword", "root", "new")
	tr.call("UserChangePassword", "nobody", "new")
	tr.call("UserList")
	tr.call("RoleList")
	for range 2 {
		tr.call("RoleGet", "reader")
		tr.call("UserGet", "bare")
		tr.call("RoleRevokePermission", "reader", "a", "b")
		tr.call("UserRevokeRole", "bare", "root")
		tr.call("RoleDelete", "reader")
		tr.call("UserDelete", "bare")
	}
	tr.call("AuthDisable")
	tr.call("AuthEnable")
	tr.call("UserGrantRole", "root", "root")
	tr.call("AuthEnable")
	tr.call("AuthStatus")
	tr.call("Authenticate", "root", "wrong")
	tr.call("Authenticate", "root", "new")
	tr.call("Get", "a")
	tr.call("Put", "a", "anonymous")
	tr.call("Watch", "a", clientv3.WithCreatedNotify())
}

func (tr *transcript) endings() {
	live := tr.ctx
	cancelled, cancel := context.WithCancel(live)
	cancel()
	expired, cancel := context.WithTimeout(live, 0)
	defer cancel()
	for i, ctx := range []context.Context{cancelled, expired, live} {
		tr.ctx = ctx
		if i == 2 {
			tr.call("Close")
		}
		tr.call("Get", "a")
		tr.call("Put", "a", "too late")
		tr.call("KeepAliveOnce", 1)
	}
}
