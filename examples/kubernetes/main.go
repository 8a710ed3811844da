// Kubernetes fits Outrigger under the etcd client that kube-apiserver uses.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"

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
	cfg, err := client.Configure(clientv3.Config{Endpoints: strings.Split(endpoints, ",")})
	if err != nil {
		return err
	}
	cli, err := kubernetes.New(cfg)
	if err != nil {
		return err
	}
	defer func() { _ = cli.Close() }()

	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	const key = "/outrigger-example/kubernetes"
	old, err := cli.Kubernetes.Get(ctx, key, kubernetes.GetOptions{})
	if err != nil {
		return err
	}
	put, err := cli.Kubernetes.OptimisticPut(ctx, key, []byte("hello"), old.KV.GetModRevision(), kubernetes.PutOptions{})
	if err != nil {
		return err
	}
	fmt.Println("stored:", put.Succeeded)
	return nil
}
