package client_test

import (
	"context"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/tests/fake"
)

// lagging answers what needs no quorum from an empty store at revision 1.
func lagging(_ context.Context, c fake.Call) (any, error) {
	switch req := c.Request.(type) {
	case *pb.RangeRequest:
		if req.Serializable && req.Revision > 1 {
			return nil, rpctypes.ErrGRPCFutureRev
		} else if req.Serializable {
			return &pb.RangeResponse{Header: c.Member.Header(1)}, nil
		}
	case *pb.TxnRequest:
		if !slices.ContainsFunc(req.Success, func(op *pb.RequestOp) bool { return !op.GetRequestRange().GetSerializable() }) {
			return &pb.TxnResponse{Header: c.Member.Header(1)}, nil
		}
	}
	return c.Serve()
}

func TestMonotonicReadsSeeTheClientsOwnWrite(t *testing.T) {
	for name, lag := range map[string]func(*rig){
		"every member lags": func(r *rig) { r.cluster.SetHook(lagging) },
		"two lag, and there is no quorum": func(r *rig) {
			r.follower.SetHook(lagging)
			r.other.SetHook(lagging)
			r.cluster.SetFaults(fake.Isolated)
			_, err := r.cli.Get(r.within(6*time.Second), "k")
			r.expect(err != nil, "there is a quorum")
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.connect(client.WithMonotonicReads())
				written, err := r.cli.Put(r.Context(), "k", "v")
				r.must(err)
				lag(r)
				for i := range 12 {
					ctx := r.within(time.Second)
					got, err := r.cli.Get(ctx, "k", clientv3.WithSerializable(), clientv3.WithRev(int64(i%2)*written.Header.Revision))
					r.must(err)
					r.expect(len(got.Kvs) == 1, "Get gave %v", got)
					ops := []clientv3.Op{clientv3.OpGet("k", clientv3.WithSerializable())}[:i%2]
					txn, err := r.cli.Txn(ctx).If(clientv3.Compare(clientv3.Value("k"), "=", "v")).Then(ops...).Commit()
					r.must(err)
					r.expect(txn.Succeeded && len(txn.Responses) == len(ops), "a Txn of %d reads gave %v", len(ops), txn)
				}
			})
		})
	}
}

func TestMonotonicReadsWaitRatherThanGoBack(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect(client.WithMonotonicReads())
		_, err := r.cli.Put(r.Context(), "k", "v")
		r.must(err)
		r.read(time.Second, clientv3.WithSerializable())
		r.expect(r.cluster.Calls(get) == 50, "50 fresh reads took %d requests", r.cluster.Calls(get))

		r.cluster.SetHook(lagging)
		r.cluster.SetFaults(fake.Isolated)
		_, err = r.cli.Get(r.within(time.Second), "k", clientv3.WithSerializable(), clientv3.WithRev(99))
		r.expect(err == rpctypes.ErrFutureRev, "a revision never seen gave %v", err)
		_, err = r.cli.Get(r.within(10*time.Second), "k", clientv3.WithSerializable())
		r.expect(err == context.DeadlineExceeded, "got %v", err)
	})
}

func TestMonotonicReadsFollowARestore(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect(client.WithMonotonicReads())
		r.leader.SetHook(on(put, func(_ context.Context, c fake.Call) (any, error) {
			return &pb.PutResponse{Header: c.Member.Header(1000)}, nil
		}))
		_, err := r.cli.Put(r.Context(), "k", "v")
		r.must(err)
		r.read(time.Second, clientv3.WithSerializable())
		r.expect(r.cluster.Calls(get) == 51, "50 reads took %d requests", r.cluster.Calls(get))
	})
}
