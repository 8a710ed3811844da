package tests

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
)

// transcript calls a client's methods by name, and notes what they return.
type transcript struct {
	cli    *clientv3.Client
	ctx    context.Context
	steps  []transcriptStep
	called map[string]bool
}

type transcriptStep struct {
	what, result string
	err          error
}

// volatile matches what differs between any two clusters.
var volatile = regexp.MustCompile(`"(cluster_id|member_id|leader|ID|id|TTL|ttl|dbSize\w*|raftIndex|raftAppliedIndex|hash|token|raft_term|raftTerm)":[^,}]*|:\d{4,5}\b`)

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
	tr.note(fmt.Sprintf("%s %.40v", method, args), tr.drain(result), err)
	return result
}

// drain turns a stream into something that can be compared.
func (tr *transcript) drain(result any) any {
	switch r := result.(type) {
	case io.ReadCloser:
		return len(must(io.ReadAll(r))) > 0
	case *clientv3.SnapshotResponse:
		return []any{r.Version, tr.drain(r.Snapshot)}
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
	tr.call("RequestProgress")
	tr.next(watch)
	tr.call("Watch", "a", clientv3.WithRev(5))
	tr.call("Watch", "a", clientv3.WithRev(2))
	tr.call("Watch", "a", clientv3.WithRev(-1))
	tr.call("Watch", "z", clientv3.WithRange("a"))

	lease := must(tr.cli.Grant(tr.ctx, 100)).ID
	tr.note("Grant", lease > 0, nil)
	tr.call("Grant", clientv3.MaxLeaseTTL+1)
	for _, id := range []clientv3.LeaseID{lease, 404} {
		for _, method := range []string{"KeepAliveOnce", "KeepAlive", "TimeToLive", "Revoke"} {
			result := tr.call(method, id)
			if r, ok := result.(*clientv3.LeaseTimeToLiveResponse); ok {
				tr.note("granted", r.GrantedTTL, nil)
			}
		}
	}
	tr.call("Leases")
}

func (tr *transcript) maintenance(c *etcdtest.Cluster) {
	self, endpoint := c.Members()[0].ID(), c.Endpoints()[0]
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
	tr.call("Snapshot")
	tr.call("SnapshotWithVersion")
	tr.call("Sync")
	tr.call("SetEndpoints", endpoint)
	tr.call("Endpoints")
	out := tr.invoke("MemberAddAsLearner", []string{"http://127.0.0.1:1"})
	added, _ := out[0].Interface().(*clientv3.MemberAddResponse)
	tr.note("MemberAddAsLearner", []any{added.Member, len(added.Members)}, nil)
	tr.call("MemberPromote", added.Member.ID)
	tr.call("MemberRemove", added.Member.ID)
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
	tr.call("Watch", "a")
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

func TestEveryMethodAnswersAsClientv3Does(t *testing.T) {
	t.Parallel()
	reserveFirst(t, quiet)
	play := func(connect func(clientv3.Config) (*clientv3.Client, error)) *transcript {
		c := startCluster(t, etcdtest.Config{Size: 1})
		eventually(t, "the member has brought its storage version up to date", func() bool {
			s := must(c.Admin().Status(bounded(t), c.Endpoints()[0]))
			return s.Version < "3.6" || strings.HasPrefix(s.StorageVersion, s.Version[:3])
		})
		tr := &transcript{ctx: bounded(t), called: map[string]bool{}}
		tr.cli = must(connect(clientv3.Config{Endpoints: c.Endpoints(), Logger: zap.NewNop()}))
		tr.keys()
		tr.streams()
		tr.maintenance(c)
		conn, _ := tr.invoke("Dial", c.Endpoints()[0])[0].Interface().(io.Closer)
		tr.note("Dial", nil, conn.Close())
		tr.auth()
		tr.endings()
		return tr
	}
	stock := play(clientv3.New)
	ours := play(func(cfg clientv3.Config) (*clientv3.Client, error) { return client.New(cfg) })

	require.Len(t, ours.steps, len(stock.steps))
	for i, want := range stock.steps {
		got := ours.steps[i]
		assert.Equal(t, want.result, got.result, want.what)
		// Sentinels are comparable values; gRPC's statuses are pointers to equal ones.
		assert.True(t, want.err == got.err || reflect.TypeOf(want.err) == reflect.TypeOf(got.err) && want.err.Error() == got.err.Error(),
			"%s: clientv3 gives %T %v, Outrigger %T %v", want.what, want.err, want.err, got.err, got.err)
	}
	accessors := []string{"ActiveConnection", "Ctx", "GetLogger", "WithLogger"}
	for method := range reflect.TypeOf(ours.cli).Methods() {
		if !ours.called[method.Name] {
			assert.Contains(t, accessors, method.Name, "the script leaves out a method")
		}
	}
}
