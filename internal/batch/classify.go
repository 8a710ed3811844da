package batch

import (
	"reflect"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/unary"
)

// kind keeps apart the calls that must not hold each other up, or fail together.
type kind uint8

const (
	// gets read single keys, and smallRanges a few.
	gets kind = iota
	smallRanges
	// identical reads of any size share the very same request.
	identical
	// puts and deletes are apart because a full database refuses the first and must take the second.
	puts
	deletes
	kinds
)

func (k kind) writes() bool { return k >= puts }

const (
	// maxOpBytes is the size of an operation, or of its reply, beyond which it gains nothing from a Txn.
	maxOpBytes = 32 << 10
	// maxSmallLimit is the largest limit that makes a range small before it has been seen.
	maxSmallLimit = 32
	// maxBareReply bounds the reply to one write, and maxPrevKVReply one with a value of the most that etcd advises.
	maxBareReply, maxPrevKVReply = 128, 10 << 20
)

// call is what a request brings to a batch.
type call struct {
	kind kind
	// ops counts its operations in a Txn.
	ops int
	// key is what a write touches, or all that a plain Get asks for.
	key []byte
	// request is the whole of an identical read.
	request string
	// read identifies a Range among the sizes, or is 0.
	read uint64
}

// classify reports false for a call that must go alone.
func (b *batcher) classify(r *unary.Request) (call, bool) {
	wanted := b.Reads && r.Plan.Kind == rpc.Read || b.Writes && r.Plan.Kind == rpc.Write
	if !wanted || !r.Plan.Typed || r.Avoid != nil || slices.ContainsFunc(r.Opts, personal) {
		return call{}, false
	}
	switch req := r.Message.(type) {
	case *pb.RangeRequest:
		_, ok := r.Reply.(*pb.RangeResponse)
		return b.classifyRange(req), ok
	case *pb.TxnRequest:
		_, ok := r.Reply.(*pb.TxnResponse)
		if !ok || r.Plan.Kind != rpc.Read {
			return call{}, false
		}
		return b.classifyTxn(req), true
	case *pb.PutRequest:
		_, ok := r.Reply.(*pb.PutResponse)
		// Older releases check neither of these inside a Txn.
		checked := req.GetLease() == 0 && !req.GetPrevKv() || b.pool.View().ChecksTxnsFully()
		return call{kind: puts, ops: 1, key: req.GetKey()}, ok && checked && fits(req.GetKey(), req.GetPrevKv(), r)
	case *pb.DeleteRangeRequest:
		_, ok := r.Reply.(*pb.DeleteRangeResponse)
		return call{kind: deletes, ops: 1, key: req.GetKey()}, ok && len(req.GetRangeEnd()) == 0 && fits(req.GetKey(), req.GetPrevKv(), r)
	}
	return call{}, false
}

// fits is false of a write that is large, or whose batch could be applied and then have its reply refused.
func fits(key []byte, prevKV bool, r *unary.Request) bool {
	reply := maxBareReply
	if prevKV {
		reply = maxPrevKVReply
	}
	return len(key) > 0 && r.Plan.Size <= maxOpBytes && rpc.ReceiveLimit(r.Opts)/maxBatchOps >= reply
}

// personal is true of an option that holds for one caller's request alone.
func personal(opt grpc.CallOption) bool {
	switch opt.(type) {
	case grpc.PerRPCCredsCallOption, grpc.AuthorityOverrideCallOption:
		return true
	case grpc.FailFastCallOption, grpc.MaxRecvMsgSizeCallOption, grpc.MaxSendMsgSizeCallOption, grpc.StaticMethodCallOption, ReadOnly:
		return false
	}
	return rpc.ReportsBack(opt) || foreign(opt)
}

// foreign is true of an option that only somebody's interceptor understands.
func foreign(opt grpc.CallOption) bool {
	t := reflect.TypeOf(opt)
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	switch t.PkgPath() {
	case "google.golang.org/grpc", "go.etcd.io/etcd/client/v3", "github.com/outrigger/outrigger/internal/pool":
		return false
	}
	return true
}

func (b *batcher) classifyRange(req *pb.RangeRequest) call {
	c := call{read: b.sizes.identify(req)}
	c.kind = b.kindOf(req, c.read)
	switch {
	case c.kind == identical:
		c.request = encode(req)
		return c
	case c.kind == gets && !req.GetKeysOnly() && !req.GetCountOnly() && !filters(req):
		c.key = req.GetKey()
	}
	c.ops = 1
	return c
}

// classifyTxn takes apart a Txn that is no more than a list of small reads.
func (b *batcher) classifyTxn(req *pb.TxnRequest) call {
	c := call{kind: gets, ops: len(req.GetSuccess())}
	if len(req.GetCompare())+len(req.GetFailure()) > 0 || c.ops == 0 {
		c.kind = identical
	}
	for _, op := range req.GetSuccess() {
		c.kind = max(c.kind, b.kindOf(op.GetRequestRange(), b.sizes.identify(op.GetRequestRange())))
	}
	if c.kind == identical {
		return call{kind: identical, request: "t" + encode(req)}
	}
	return c
}

func (b *batcher) kindOf(req *pb.RangeRequest, read uint64) kind {
	// A past revision may be compacted, and would fail the others. etcd's proxy caches serializable reads.
	present := len(req.GetKey()) > 0 && req.GetRevision() == 0 && !req.GetSerializable()
	bounded := req.GetCountOnly() || req.GetLimit() > 0 && req.GetLimit() <= maxSmallLimit
	switch small, known := b.sizes.lookup(read); {
	case !present || len(req.GetKey()) > maxOpBytes || known && !small:
		return identical
	case len(req.GetRangeEnd()) == 0:
		return gets
	case known || bounded:
		return smallRanges
	}
	return identical
}

func filters(req *pb.RangeRequest) bool {
	return req.GetMinModRevision()|req.GetMaxModRevision()|req.GetMinCreateRevision()|req.GetMaxCreateRevision() != 0 ||
		req.GetSortOrder() != 0 || req.GetSortTarget() != 0
}

func encode(req proto.Message) string {
	wire, _ := proto.Marshal(req) // these have no field that can be invalid
	return string(wire)
}
