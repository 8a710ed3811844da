// Stubs takes and releases a lock with generated stubs, over a connection from client.Dial.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"

	"github.com/outrigger/outrigger/client"
)

func main() {
	endpoints := flag.String("endpoints", "127.0.0.1:2379", "etcd endpoints, separated by commas")
	flag.Parse()
	if err := run(*endpoints); err != nil {
		log.Fatal(err)
	}
}

func run(endpoints string) error {
	conn, err := client.Dial(clientv3.Config{Endpoints: strings.Split(endpoints, ",")})
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()

	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	lease, err := pb.NewLeaseClient(conn).LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: 60})
	if err != nil {
		return err
	}
	locks := v3lockpb.NewLockClient(conn)
	held, err := locks.Lock(ctx, &v3lockpb.LockRequest{Name: []byte("/outrigger-example/lock"), Lease: lease.ID})
	if err != nil {
		return err
	}
	fmt.Printf("holding %s\n", held.Key)
	_, err = locks.Unlock(ctx, &v3lockpb.UnlockRequest{Key: held.Key})
	return err
}
