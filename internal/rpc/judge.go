package rpc

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// Judge returns the verdict on the error of an attempt that was sent. It knows the request, so
// it can be both surer and more careful than [RuleFor]. checksTxnsFully is whether every
// member is known to check the permissions of all that is in a Txn.
func (p *Plan) Judge(req any, opts []grpc.CallOption, err error, checksTxnsFully bool) Rule {
	rule := RuleFor(err)
	var txn *pb.TxnRequest
	if p.Typed {
		txn, _ = req.(*pb.TxnRequest)
	}
	var notApplied bool
	switch {
	case rule.isMessageLimit():
		notApplied = requestTooLarge(req, opts, err)
	case p.Kind == Composite && rule.Action == LogIn:
		rule.Reenter = p.Method.Has(Reentrant) // its token can expire while it waits, with its key in the queue
		notApplied = !rule.Reenter
	case p.Kind == Composite && !provesCompositeUnstarted(p.Method, rule, err):
	case rule.ofRead:
		notApplied = !appliesElsewhere(txn, err)
	case rule.Action == LogIn && !Is(err, rpctypes.ErrGRPCInvalidAuthToken):
		notApplied = !onlyReadsAreChecked(txn) || checksTxnsFully
	default:
		return rule
	}
	rule.Outcome = Unknown
	if notApplied {
		rule.Outcome = NotApplied
	}
	return rule
}

// provesCompositeUnstarted is true of the few errors that no step of a composite call
// can have preceded. Errors of the lock and election handlers come with the code Unknown.
func provesCompositeUnstarted(m *Method, rule Rule, err error) bool {
	if m.Has(RetriedByServer) {
		return !Is(err, rpctypes.ErrGRPCNoLeader)
	}
	return rule.onArrival || Is(err, rpctypes.ErrGRPCNoLeader) && status.Code(err) == codes.Unavailable
}

// appliesElsewhere reports whether the other members may have applied a Txn that this one
// refused. Before etcd 3.7 they drop its top-level reads, and with them the cause of the error.
func appliesElsewhere(txn *pb.TxnRequest, err error) bool {
	return summarize(txn).writes && slices.ContainsFunc(TopLevelReads(txn), func(r *pb.RangeRequest) bool {
		if !Is(err, rpctypes.ErrGRPCPermissionDenied) {
			return r.GetRevision() != 0
		}
		// Every member checks the right to read what is compared.
		return !slices.ContainsFunc(txn.GetCompare(), func(c *pb.Compare) bool {
			return bytes.Equal(c.GetKey(), r.GetKey()) && bytes.Equal(c.GetRangeEnd(), r.GetRangeEnd())
		})
	})
}

// onlyReadsAreChecked reports whether a member that drops a Txn's reads, and checks nothing
// in nested Txns, would apply its writes whoever sent it.
func onlyReadsAreChecked(txn *pb.TxnRequest) bool {
	writesAtTopLevel := slices.ContainsFunc(slices.Concat(txn.GetSuccess(), txn.GetFailure()), func(op *pb.RequestOp) bool {
		_, ok := WrittenBy(op)
		return ok
	})
	return summarize(txn).writes && !writesAtTopLevel && len(txn.GetCompare()) == 0 && len(TopLevelReads(txn)) > 0
}

// requestTooLarge reports whether a size limit provably refused the request, and not its reply.
func requestTooLarge(req any, opts []grpc.CallOption, err error) bool {
	refusal, sizes, _ := strings.CutLast(rpctypes.ErrorDesc(err), " (")
	var size, limit int
	if _, err := fmt.Sscanf(sizes, "%d vs. %d)", &size, &limit); err != nil {
		return false
	}
	if refusal == receiveLimitMessage && limit == ReceiveLimit(opts) {
		return false // a reply can be as long as its request
	}
	message, ok := req.(proto.Message)
	return ok && size == proto.Size(message)
}
