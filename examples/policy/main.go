// Policy reads through a policy of its own, which keeps reads off the leader.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/client"
)

func main() {
	endpoints := flag.String("endpoints", "127.0.0.1:2379", "etcd endpoints, separated by commas")
	flag.Parse()
	if err := run(*endpoints); err != nil {
		log.Fatal(err)
	}
}

type spareLeader struct{}

func (spareLeader) Pick(call balancer.Call, candidates []balancer.Candidate) int {
	i := balancer.Default().Pick(call, candidates)
	if call.Need != balancer.Write && candidates[i].Writer {
		return (i + 1) % len(candidates)
	}
	return i
}

func run(endpoints string) error {
	cli, err := client.New(clientv3.Config{Endpoints: strings.Split(endpoints, ",")}, client.WithPolicy(spareLeader{}))
	if err != nil {
		return err
	}
	defer func() { _ = cli.Close() }()

	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	for range 6 {
		resp, err := cli.Get(ctx, "/outrigger-example/policy")
		if err != nil {
			return err
		}
		fmt.Printf("read from member %x\n", resp.Header.MemberId)
	}
	return nil
}
