package tests

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/lock"
)

const quorumOwnerKey, quorumTokenKey = "q.quorum/v1/owner", "q.quorum/v1/token"

// startIndependent starts n clusters of one member, with stock and Outrigger clients in turn.
func startIndependent(t *testing.T, n int) (members []*etcdtest.Member, clients []*clientv3.Client) {
	ids := map[uint64]bool{}
	for i := range n {
		c := startCluster(t, etcdtest.Config{Size: 1})
		members = append(members, c.Members()[0])
		if i%2 == 0 {
			clients = append(clients, connectStock(t, configFor(c)))
		} else {
			clients = append(clients, connect(t, configFor(c)))
		}
		ids[must(clients[i].Get(bounded(t), "k")).Header.GetClusterId()] = true
	}
	require.Len(t, ids, n)
	return members, clients
}

func quorumOf(clients []*clientv3.Client, ttl time.Duration) *lock.Quorum {
	return must(lock.NewQuorum(clients, lock.QuorumConfig{TTL: ttl, StepTimeout: time.Second, MaxExtensions: 2}))
}

func TestQuorumLockExcludesWithAMinorityGone(t *testing.T) {
	t.Parallel()
	for _, n := range []int{3, 5} {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			t.Parallel()
			members, clients := startIndependent(t, n)
			ctx, quorum := bounded(t), quorumOf(clients, 10*time.Second)
			var inside, last atomic.Int64
			contend := func(rivals, holds int) {
				var running sync.WaitGroup
				for range rivals {
					running.Go(func() {
						for range holds {
							held, err := quorum.Lock(ctx, "q")
							if !assert.NoError(t, err) {
								return
							}
							assert.EqualValues(t, 1, inside.Add(1))
							assert.Less(t, last.Swap(int64(held.Token())), held.Token())
							assert.NoError(t, held.Extend(ctx))
							inside.Add(-1)
							assert.NoError(t, held.Release(ctx))
						}
					})
				}
				running.Wait()
			}
			contend(4, 4)
			for _, m := range members[:n/2] {
				require.NoError(t, m.Kill())
			}
			contend(2, 2)
			require.NoError(t, members[n/2].Kill())
			require.ErrorIs(t, errorOf(quorum.TryLock(ctx, "q")), lock.ErrNoMajority)
			require.Zero(t, versionOf(t, clients[n-1], quorumOwnerKey))
		})
	}
}

func TestQuorumTokensRiseAcrossMajorities(t *testing.T) {
	t.Parallel()
	_, clients := startIndependent(t, 3)
	ctx, quorum := bounded(t), quorumOf(clients, longTTL)
	for i, barred := range []int{0, 0, 0, 1, 2, 2, 0, 1, 1, 2, 0} {
		must(clients[barred].Put(ctx, quorumOwnerKey, "another"))
		held := must(quorum.Lock(ctx, "q"))
		require.EqualValues(t, i+1, held.Token())
		stored := must(clients[(barred+1)%3].Get(ctx, "q", clientv3.WithPrefix())).Kvs
		require.Len(t, stored, 2)
		require.Equal(t, "q.quorum/v1/owner", string(stored[0].Key))
		require.NotZero(t, stored[0].Lease)
		require.Equal(t, "q.quorum/v1/token", string(stored[1].Key))
		require.Equal(t, fmt.Sprint(i+1), string(stored[1].Value))
		require.Zero(t, stored[1].Lease)
		require.NoError(t, held.Release(ctx))
		require.EqualValues(t, 1, must(clients[barred].Delete(ctx, quorumOwnerKey)).Deleted)
	}
}

func TestQuorumReleasesEverywhereOnFailure(t *testing.T) {
	t.Parallel()
	members, clients := startIndependent(t, 3)
	ctx, quorum := bounded(t), quorumOf(clients, longTTL)
	for _, m := range members[1:] {
		m.Delay(20 * time.Millisecond) // so that the first is taken before the attempt fails
	}
	for _, tc := range []struct {
		key, value string
		want       error
	}{
		{quorumOwnerKey, "another", lock.ErrLocked},
		{quorumTokenKey, "junk", lock.ErrNoMajority},
		{quorumTokenKey, "9223372036854775807", lock.ErrNoMajority},
	} {
		for _, cli := range clients[1:] {
			must(cli.Put(ctx, tc.key, tc.value))
		}
		require.ErrorIs(t, errorOf(quorum.TryLock(ctx, "q")), tc.want)
		for _, cli := range clients[1:] {
			require.EqualValues(t, 1, must(cli.Delete(ctx, tc.key)).Deleted)
		}
		for _, cli := range clients {
			require.Zero(t, versionOf(t, cli, quorumOwnerKey))
		}
	}
}

func TestQuorumExtensionIsBounded(t *testing.T) {
	t.Parallel()
	_, clients := startIndependent(t, 3)
	ctx, quorum := bounded(t), quorumOf(clients, 3*time.Second)
	older, held := must(quorum.Lock(ctx, "q")), must(quorum.Lock(ctx, "unextended"))
	eventually(t, "a second of the TTL has gone", func() bool {
		kvs := must(clients[0].Leases(ctx)).Leases
		return len(kvs) > 0 && must(clients[0].TimeToLive(ctx, kvs[0].ID)).TTL < 2
	})
	require.NoError(t, older.Extend(ctx))
	require.NoError(t, older.Extend(ctx))
	require.ErrorIs(t, older.Extend(ctx), lock.ErrExtensionLimit)
	<-held.Context().Done()
	require.NoError(t, older.Context().Err())
	require.ErrorIs(t, held.Extend(ctx), lock.ErrExpired)

	next := must(quorumOf(clients, longTTL).Lock(ctx, "q"))
	require.ErrorIs(t, context.Cause(older.Context()), lock.ErrExpired)
	require.Greater(t, next.Token(), older.Token())
	require.NoError(t, older.Release(ctx))
	require.NoError(t, next.Extend(ctx))
	for _, cli := range clients {
		must(cli.Delete(ctx, quorumOwnerKey))
	}
	require.ErrorIs(t, next.Extend(ctx), lock.ErrLost)
}

func TestQuorumRefusesTwoClientsOfOneCluster(t *testing.T) {
	t.Parallel()
	members, clients := startIndependent(t, 2)
	clients[0] = connectStock(t, clientv3.Config{Endpoints: []string{members[0].DirectEndpoint()}})
	members[0].Delay(100 * time.Millisecond) // the others make a majority long before the twin answers
	twin := connectStock(t, clientv3.Config{Endpoints: []string{members[0].Endpoint()}})
	quorum := must(lock.NewQuorum(append(clients, twin), lock.QuorumConfig{TTL: longTTL}))
	for range 2 {
		require.ErrorIs(t, errorOf(quorum.Lock(bounded(t), "q")), lock.ErrSameCluster)
	}
	require.Zero(t, versionOf(t, clients[1], quorumOwnerKey))
}
