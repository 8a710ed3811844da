package tests

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/lock"
)

// The keys here are as version 1 of each format wrote them. They must never be edited.
func TestVersion1FormatsStillOpen(t *testing.T) {
	t.Parallel()
	const lease = 0x694d8f2a1c0b7e05
	cfg, ctx := startSingle(t), bounded(t)
	admin, cli := connectStock(t, cfg), connectLossy(t, cfg, client.WithExactlyOnceWrites("receipts"))
	must(pb.NewLeaseClient(admin.ActiveConnection()).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: lease, TTL: 600}))
	stored := map[string]string{
		"jobs/reindex/694d8f2a1c0b7e05-1": "",
		"primary/694d8f2a1c0b7e05-a":      "10.0.0.7",
		"q.quorum/v1/owner":               "MZXW6YTBOJQXU2LTMZXW6YTBOI",
		"receipts/v1/694d8f2a1c0b7e05/1":  "17",
	}
	created := map[string]int64{}
	for key, value := range stored {
		created[key] = must(admin.Put(ctx, key, value, clientv3.WithLease(lease))).Header.Revision
	}
	must(admin.Put(ctx, "q.quorum/v1/token", "41"))

	session, quorum := lockSession(cli, longTTL), quorumOf([]*clientv3.Client{cli}, longTTL)
	assert.ErrorIs(t, errorOf(session.TryLock(ctx, "jobs/reindex")), lock.ErrLocked)
	assert.ErrorIs(t, errorOf(quorum.TryLock(ctx, "q")), lock.ErrLocked)
	const key = "primary/694d8f2a1c0b7e05-a"
	assert.Equal(t, lock.Leader{Key: key, Value: "10.0.0.7", Token: lock.Token(created[key])}, must(observeLeaders(t, cli, "primary")()))

	// A receipt is its own client's to read. Others must leave it be, and write theirs in its form.
	earnRetry(t, cli)
	must(cli.Put((&loss{method: pb.KV_Txn_FullMethodName}).in(t), "k", "v"))
	assert.EqualValues(t, 1, versionOf(t, admin, "k"))
	for _, receipt := range receiptsOf(t, admin) {
		assert.Regexp(t, `^receipts/v1/[0-9a-f]{16}/[1-9]\d*=\d+$`, string(receipt.Key)+"="+string(receipt.Value))
	}
	for key, value := range stored {
		kv := must(admin.Get(ctx, key)).Kvs[0]
		assert.Equal(t, []any{value, created[key]}, []any{string(kv.Value), kv.ModRevision}, key)
	}

	waiter := inBackground(ctx, session.Lock, "jobs/reindex")
	awaitQueue(t, admin, "jobs/reindex", 2)
	must(admin.Revoke(ctx, lease))
	require.Greater(t, must(waiter()).Token(), lock.Token(created["jobs/reindex/694d8f2a1c0b7e05-1"]))
	assert.EqualValues(t, 42, must(quorum.TryLock(ctx, "q")).Token())
}
