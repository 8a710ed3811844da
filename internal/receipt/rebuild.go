package receipt

import (
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/internal/rpc"
)

// replay works out the reply to a write that was applied at a known revision, from
// the store as it was just before and just after.
type replay struct {
	read     func(*pb.RangeRequest) (*pb.RangeResponse, error)
	revision int64
	// steps are the puts, deletes and reads that ran, in order, each with its empty response.
	steps []replayStep
	// changed is whether a step so far has changed the store.
	changed bool
}

type replayStep struct {
	op   *pb.RequestOp
	resp *pb.ResponseOp
}

// rebuild returns the response that op got.
func rebuild(read func(*pb.RangeRequest) (*pb.RangeResponse, error), op *pb.RequestOp, revision int64, receiptKey []byte) (*pb.ResponseOp, error) {
	r := replay{read: read, revision: revision}
	resp, err := r.trace(op)
	if err != nil {
		return nil, err
	}
	count := len(r.steps)
	r.steps = append(r.steps, replayStep{op: rpc.PutOp(receiptKey, nil, 0)})
	for i := range count {
		if err := r.fill(i); err != nil {
			return nil, err
		}
	}
	return resp, nil
}

// trace follows the branches that were taken. etcd decides them all before it changes anything.
func (r *replay) trace(op *pb.RequestOp) (*pb.ResponseOp, error) {
	txn := op.GetRequestTxn()
	if txn == nil {
		r.steps = append(r.steps, replayStep{op, &pb.ResponseOp{}})
		return r.steps[len(r.steps)-1].resp, nil
	}
	succeeded, err := r.held(txn.GetCompare())
	if err != nil {
		return nil, err
	}
	resp, branch := &pb.TxnResponse{Header: &pb.ResponseHeader{}, Succeeded: succeeded}, txn.GetFailure()
	if succeeded {
		branch = txn.GetSuccess()
	}
	for _, inner := range branch {
		traced, err := r.trace(inner)
		if err != nil {
			return nil, err
		}
		resp.Responses = append(resp.Responses, traced)
	}
	return &pb.ResponseOp{Response: &pb.ResponseOp_ResponseTxn{ResponseTxn: resp}}, nil
}

func (r *replay) held(compares []*pb.Compare) (bool, error) {
	for _, c := range compares {
		kvs, err := r.before(rpc.Span{Key: c.GetKey(), End: c.GetRangeEnd()}, c.GetTarget() != pb.Compare_VALUE && c.GetTarget() != pb.Compare_LEASE)
		if err != nil {
			return false, err
		}
		if len(kvs) == 0 {
			if c.GetTarget() == pb.Compare_VALUE {
				return false, nil
			}
			kvs = []*mvccpb.KeyValue{{}}
		}
		if slices.ContainsFunc(kvs, func(kv *mvccpb.KeyValue) bool { return !rpc.Satisfies(kv, c) }) {
			return false, nil
		}
	}
	return true, nil
}

func (r *replay) before(s rpc.Span, keysOnly bool) ([]*mvccpb.KeyValue, error) {
	resp, err := r.read(&pb.RangeRequest{Key: s.Key, RangeEnd: s.End, Revision: r.revision - 1, KeysOnly: keysOnly})
	return resp.GetKvs(), err
}

func (r *replay) header() *pb.ResponseHeader {
	if r.changed {
		return &pb.ResponseHeader{Revision: r.revision}
	}
	return &pb.ResponseHeader{Revision: r.revision - 1}
}

func (r *replay) fill(i int) (err error) {
	step := r.steps[i]
	switch op := step.op; {
	case op.GetRequestPut() != nil:
		r.changed = true
		resp := &pb.PutResponse{Header: r.header()}
		step.resp.Response = &pb.ResponseOp_ResponsePut{ResponsePut: resp}
		if op.GetRequestPut().GetPrevKv() {
			var kvs []*mvccpb.KeyValue
			if kvs, err = r.remaining(i, false); len(kvs) > 0 {
				resp.PrevKv = kvs[0]
			}
		}
	case op.GetRequestDeleteRange() != nil:
		var kvs []*mvccpb.KeyValue
		kvs, err = r.remaining(i, !op.GetRequestDeleteRange().GetPrevKv())
		r.changed = r.changed || len(kvs) > 0
		resp := &pb.DeleteRangeResponse{Header: r.header(), Deleted: int64(len(kvs))}
		if op.GetRequestDeleteRange().GetPrevKv() {
			resp.PrevKvs = kvs
		}
		step.resp.Response = &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: resp}
	default:
		var resp *pb.RangeResponse
		if resp, err = r.reread(i); err == nil {
			resp.Header = r.header()
			step.resp.Response = &pb.ResponseOp_ResponseRange{ResponseRange: resp}
		}
	}
	return err
}

var errBetweenWrites = errors.New("an operation ran between two writes to its keys, a state that no revision holds")

// remaining returns the keys that write i found, less those that earlier deletes had taken.
func (r *replay) remaining(i int, keysOnly bool) ([]*mvccpb.KeyValue, error) {
	target, _ := rpc.WrittenBy(r.steps[i].op)
	kvs, err := r.before(target, keysOnly)
	for _, earlier := range r.steps[:i] {
		if written, ok := rpc.WrittenBy(earlier.op); ok && written.Overlaps(target) {
			if earlier.op.GetRequestPut() != nil {
				return nil, errBetweenWrites // etcd's check for duplicate keys misses a few of these
			}
			kvs = slices.DeleteFunc(kvs, func(kv *mvccpb.KeyValue) bool { return written.Contains(kv.GetKey()) })
		}
	}
	return kvs, err
}

// reread repeats read i at the revision that holds what it saw.
func (r *replay) reread(i int) (*pb.RangeResponse, error) {
	req := proto.CloneOf(r.steps[i].op.GetRequestRange())
	req.Serializable = false
	touches := func(s replayStep) bool {
		written, ok := rpc.WrittenBy(s.op)
		return ok && written.Overlaps(rpc.Span{Key: req.GetKey(), End: req.GetRangeEnd()})
	}
	switch {
	case req.GetRevision() > 0:
	case !slices.ContainsFunc(r.steps[:i], touches):
		req.Revision = r.revision - 1
	case !slices.ContainsFunc(r.steps[i:], touches):
		req.Revision = r.revision
	default:
		return nil, errBetweenWrites
	}
	return r.read(req)
}
