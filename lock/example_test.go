package lock_test

import (
	"context"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/lock"
)

func ExampleSession_Lock() {
	var cli *clientv3.Client // from client.New or clientv3.New
	ctx := context.Background()
	session, err := lock.NewSession(cli, 10*time.Second)
	if err != nil {
		panic(err)
	}
	defer func() { _ = session.Close(ctx) }()

	held, err := session.Lock(ctx, "jobs/reindex")
	if err != nil {
		panic(err)
	}
	defer func() { _ = held.Release(ctx) }()
	if _, err := held.Txn(held.Context(), clientv3.OpPut("index", "new")); err != nil {
		fmt.Println("not confirmed:", err)
	}
}

func ExampleObserve() {
	var cli *clientv3.Client // from client.New or clientv3.New
	for leader, err := range lock.Observe(context.Background(), cli, "scheduler") {
		if err != nil {
			panic(err)
		}
		fmt.Println(leader.Value, "leads with token", leader.Token)
	}
}

func ExampleQuorum() {
	var east, west, north *clientv3.Client // one for each cluster
	ctx := context.Background()
	quorum, err := lock.NewQuorum([]*clientv3.Client{east, west, north}, lock.QuorumConfig{TTL: 10 * time.Second})
	if err != nil {
		panic(err)
	}
	held, err := quorum.Lock(ctx, "failover")
	if err != nil {
		panic(err)
	}
	defer func() { _ = held.Release(ctx) }()
	fmt.Println("send this with each write:", held.Token())
}

func ExampleFence() {
	var fence lock.Fence
	write := func() error { return nil }
	fmt.Println(fence.Do(34, write))
	fmt.Println(fence.Do(33, write))
	// Output:
	// <nil>
	// lock: stale fencing token: 33 is below 34
}
