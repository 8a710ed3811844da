// Stubs takes and releases a lock with generated stubs, over a connection from client.Dial.
//
// The stubs of etcd's lock and election services work on that connection too. They come
// with the etcd server's module, so this program makes its lock of a lease and a Txn.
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
	leases := pb.NewLeaseClient(conn)
	lease, err := leases.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: 60})
	if err != nil {
		return err
	}
	key := []byte("/outrigger-example/lock/holder")
	absent := &pb.Compare{Key: key, Target: pb.Compare_CREATE, TargetUnion: &pb.Compare_CreateRevision{}}
	put := &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: key, Lease: lease.ID}}}
	taken, err := pb.NewKVClient(conn).Txn(ctx, &pb.TxnRequest{Compare: []*pb.Compare{absent}, Success: []*pb.RequestOp{put}})
	if err != nil {
		return err
	}
	if taken.Succeeded {
		fmt.Printf("holding %s\n", key)
	} else {
		fmt.Printf("another program holds %s\n", key)
	}
	_, err = leases.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: lease.ID})
	return err
}
