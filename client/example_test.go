package client_test

import (
	"context"
	"log"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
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
