package rpc

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func TestEveryRPCHasAKind(t *testing.T) {
	services := (&pb.RangeRequest{}).ProtoReflect().Descriptor().ParentFile().Services()
	if services.Len() == 0 {
		t.Fatal("found no service")
	}
	for i := range services.Len() {
		service := services.Get(i)
		for j := range service.Methods().Len() {
			rpc := service.Methods().Get(j)
			name := "/" + string(service.FullName()) + "/" + string(rpc.Name())
			m, listed := Lookup(name)
			if kind := m.Kind; !listed || rpc.IsStreamingServer() != (kind == Resumed || kind == Restarted) || rpc.IsStreamingClient() != (kind == Resumed) {
				t.Errorf("%s: listed %v, as %v", name, listed, kind)
			}
		}
	}
}

// rpctypes exports no list of its errors, so this reads its source.
func TestEveryServerErrorHasARule(t *testing.T) {
	dir, err := exec.Command("go", "list", "-f", "{{.Dir}}", "go.etcd.io/etcd/api/v3/v3rpc/rpctypes").Output()
	if err != nil {
		t.Fatal(err)
	}
	source, err := os.ReadFile(filepath.Join(strings.TrimSpace(string(dir)), "error.go"))
	if err != nil {
		t.Fatal(err)
	}
	declared := regexp.MustCompile(`ErrGRPC(\w+)\s*= status\.\w+\(codes\.\w+, "([^"]+)"`).FindAllStringSubmatch(string(source), -1)
	if len(declared) < 50 {
		t.Fatalf("found only %d errors", len(declared))
	}
	neverEndsAUnaryCall := []string{"WatchCanceled", "DeadlineExceeded", "ClusterIDMismatch", "ClusterIdMismatch"}
	for _, d := range declared {
		if name, text := d[1], d[2]; RuleFor(status.Error(codes.Unknown, text)).Message != text && !slices.Contains(neverEndsAUnaryCall, name) {
			t.Errorf("no rule for %s", name)
		}
	}
}

func TestATxnIsAReadOnlyIfNoBranchWrites(t *testing.T) {
	type ops = []*pb.RequestOp
	read := func(serializable bool) *pb.RequestOp {
		r := &pb.RangeRequest{Serializable: serializable}
		return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}}
	}
	nested := func(op *pb.RequestOp) *pb.RequestOp {
		return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: &pb.TxnRequest{Failure: ops{op}}}}
	}
	local := read(true)
	put, remove := &pb.RequestOp{Request: &pb.RequestOp_RequestPut{}}, &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{}}
	for name, test := range map[string]struct {
		then, otherwise ops
		need            Need
	}{
		"compares only":     {nil, nil, NeedLocalRead},
		"serializable":      {ops{local}, nil, NeedLocalRead},
		"linearizable":      {ops{local}, ops{read(false)}, NeedRead},
		"nested read":       {ops{nested(local)}, nil, NeedRead},
		"put in else":       {ops{read(false)}, ops{put}, NeedWrite},
		"nested delete":     {ops{nested(remove)}, nil, NeedWrite},
		"unknown operation": {ops{{}}, nil, NeedWrite},
	} {
		p := PlanFor(pb.KV_Txn_FullMethodName, &pb.TxnRequest{Success: test.then, Failure: test.otherwise})
		if p.Need != test.need || p.Repeatable() != (test.need != NeedWrite) {
			t.Errorf("%s: got %+v", name, p)
		}
	}
}
