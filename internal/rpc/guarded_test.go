package rpc

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// model is a store of the keys a, b and c.
type model struct {
	revision int64
	keys     [3]*mvccpb.KeyValue
}

func modelKey(i int) []byte { return []byte{byte('a' + i)} }

// within is apart from Span.contains, which is under test.
func within(i int, key, end []byte) bool {
	k := modelKey(i)[0]
	return k == key[0] && len(end) == 0 || len(end) > 0 && k >= key[0] && (end[0] == 0 || k < end[0])
}

func (m model) holds(c *pb.Compare) bool {
	found := false
	for i, kv := range m.keys {
		if kv != nil && within(i, c.Key, c.RangeEnd) {
			if found = true; !Satisfies(kv, c) {
				return false
			}
		}
	}
	return found || c.Target != pb.Compare_VALUE && Satisfies(nil, c)
}

// run reports whether op changed the store.
func (m *model) run(op *pb.RequestOp) bool {
	before := *m
	m.apply(before, op)
	return m.revision != before.revision
}

func (m *model) apply(before model, op *pb.RequestOp) {
	if txn := op.GetRequestTxn(); txn != nil {
		branch := txn.Success
		if slices.ContainsFunc(txn.Compare, func(c *pb.Compare) bool { return !before.holds(c) }) {
			branch = txn.Failure
		}
		for _, inner := range branch {
			m.apply(before, inner)
		}
	}
	for i, old := range m.keys {
		if put := op.GetRequestPut(); put != nil && within(i, put.Key, nil) {
			m.revision = before.revision + 1
			m.keys[i] = &mvccpb.KeyValue{Value: put.Value, Version: old.GetVersion() + 1, ModRevision: m.revision, CreateRevision: m.revision}
			if old != nil {
				m.keys[i].CreateRevision = old.CreateRevision
			}
		}
		if del := op.GetRequestDeleteRange(); del != nil && old != nil && within(i, del.Key, del.RangeEnd) {
			m.revision, m.keys[i] = before.revision+1, nil
		}
	}
}

func randomEnd(rng *rand.Rand) []byte {
	return [][]byte{nil, nil, nil, {0}, modelKey(rng.IntN(4))}[rng.IntN(5)]
}

func randomOp(rng *rand.Rand, kinds int) *pb.RequestOp {
	switch key := modelKey(rng.IntN(3)); rng.IntN(kinds) {
	case 0, 1:
		return PutOp(key, modelKey(rng.IntN(2)), 0)
	case 2:
		return AsOp(&pb.DeleteRangeRequest{Key: key, RangeEnd: randomEnd(rng)})
	case 3:
		return GetOp(key)
	}
	return AsOp(randomTxn(rng))
}

func randomTxn(rng *rand.Rand) *pb.TxnRequest {
	txn := &pb.TxnRequest{}
	for range 1 + rng.IntN(2) {
		c := ModRevisionIs(modelKey(rng.IntN(3)), rng.Int64N(5))
		switch c.RangeEnd = randomEnd(rng); rng.IntN(8) {
		case 0:
			c.Result = pb.Compare_CompareResult(rng.IntN(4))
		case 1:
			c.Target, c.TargetUnion = pb.Compare_VERSION, &pb.Compare_Version{Version: rng.Int64N(3)}
		case 2:
			c.Target, c.TargetUnion = pb.Compare_CREATE, &pb.Compare_CreateRevision{CreateRevision: rng.Int64N(5)}
		}
		txn.Compare = append(txn.Compare, c)
	}
	for range rng.IntN(4) {
		txn.Success = append(txn.Success, randomOp(rng, 5))
	}
	for range rng.IntN(2) {
		txn.Failure = append(txn.Failure, randomOp(rng, 5))
	}
	return txn
}

// mostChanges is the most times that txn changed the store in any of some random histories.
func mostChanges(rng *rand.Rand, txn *pb.TxnRequest, histories int) (most int) {
	for range histories {
		m, changes := model{}, 0
		for range 20 {
			if rng.IntN(2) == 0 {
				m.run(randomOp(rng, 3))
			} else if m.run(AsOp(txn)) {
				changes++
			}
		}
		most = max(most, changes)
	}
	return most
}

func TestGuardedTxnChangesTheStoreAtMostOnce(t *testing.T) {
	applied := 0
	for seed := range uint64(20000) {
		rng := rand.New(rand.NewPCG(seed, 0))
		if txn := randomTxn(rng); guarded(txn) {
			changes := mostChanges(rng, txn, 30)
			require.LessOrEqual(t, changes, 1, "seed %d: %v", seed, txn)
			applied += changes
		}
	}
	require.Greater(t, applied, 500, "too few guarded Txns ever succeeded")
}

func TestNearMissesOfGuardedApplyTwice(t *testing.T) {
	a, b := modelKey(0), modelKey(1)
	putA, putB := []*pb.RequestOp{PutOp(a, a, 0)}, []*pb.RequestOp{PutOp(b, a, 0)}
	unchanged := []*pb.Compare{ModRevisionIs(a, 1)}
	for name, txn := range map[string]*pb.TxnRequest{
		"create":          {Compare: []*pb.Compare{ModRevisionIs(a, 0)}, Success: putA},
		"version":         {Compare: []*pb.Compare{{Key: a, Target: pb.Compare_VERSION, TargetUnion: &pb.Compare_Version{Version: 1}}}, Success: putA},
		"value":           {Compare: []*pb.Compare{{Key: a, Target: pb.Compare_VALUE, TargetUnion: &pb.Compare_Value{Value: b}}}, Success: putA},
		"writing failure": {Compare: unchanged, Success: putA, Failure: putB},
		"another key":     {Compare: unchanged, Success: putB},
		"uncertain write": {Compare: unchanged, Success: []*pb.RequestOp{AsOp(&pb.TxnRequest{Compare: []*pb.Compare{ModRevisionIs(b, 99)}, Success: putA, Failure: putB})}},
	} {
		require.False(t, guarded(txn), name)
		require.Greater(t, mostChanges(rand.New(rand.NewPCG(1, 0)), txn, 500), 1, name)
	}
}
