package client_test

import (
	"context"
	"log"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/retry"
)

func ExampleNew() {
	cli, err := client.New(clientv3.Config{Endpoints: []string{"etcd-1:2379", "etcd-2:2379", "etcd-3:2379"}})
	if err != nil {
		log.Fatal(err)
	}
	defer cli.Close()

	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	if err := client.WaitReady(ctx, cli); err != nil {
		log.Print(err) // gives the reason for each endpoint
		return
	}
	if _, err := cli.Put(ctx, "greeting", "hello"); err != nil {
		log.Print(err, client.Health(cli))
	}
}

func ExampleOption() {
	var group health.Group
	cli, err := client.New(clientv3.Config{Endpoints: []string{"etcd-1:2379", "etcd-2:2379", "etcd-3:2379"}},
		client.WithTLSFiles("client.pem", "client.key", "ca.pem"),
		client.WithClusterID(0xcdf818194e3a8c32),
		client.WithDNS(nil, 10*time.Second),
		client.WithPolicy(balancer.LeastLatency()),
		client.WithExactlyOnceWrites("myapp/receipts"),
		client.WithMonotonicReads(),
		client.WithReadBatching(),
		client.WithSharedHealth(&group),
		client.WithWaitForever(),
	)
	if err != nil {
		log.Fatal(err)
	}
	defer cli.Close()
}

func ExampleWithHooks() {
	cli, err := client.New(clientv3.Config{Endpoints: []string{"etcd-1:2379", "etcd-2:2379", "etcd-3:2379"}}, client.WithHooks(client.Hooks{
		StateChanged: func(s health.Snapshot) { log.Print(s) },
		Event: func(e retry.Event) {
			if e.Kind == retry.OutcomeUnknown {
				log.Printf("%s may or may not have been applied: %v", e.Method, e.Err)
			}
		},
	}))
	if err != nil {
		log.Fatal(err)
	}
	defer cli.Close()
}

func ExampleConfigure() {
	cfg, err := client.Configure(clientv3.Config{Endpoints: []string{"etcd-1:2379", "etcd-2:2379", "etcd-3:2379"}})
	if err != nil {
		log.Fatal(err)
	}
	cli, err := clientv3.New(cfg) // as a library would that takes a Config
	if err != nil {
		log.Fatal(err)
	}
	defer cli.Close()
}

func ExampleDial() {
	conn, err := client.Dial(clientv3.Config{Endpoints: []string{"etcd-1:2379", "etcd-2:2379", "etcd-3:2379"}})
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	log.Print(pb.NewKVClient(conn).Range(context.Background(), &pb.RangeRequest{Key: []byte("greeting")}))
}
