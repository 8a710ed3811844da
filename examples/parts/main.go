// Parts puts the resolver, the balancer and the interceptors on a plain gRPC connection.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/keepalive"
	"github.com/outrigger/outrigger/resolver"
	"github.com/outrigger/outrigger/retry"
)

func main() {
	endpoints := flag.String("endpoints", "127.0.0.1:2379", "etcd endpoints, separated by commas")
	flag.Parse()
	if err := run(*endpoints); err != nil {
		log.Fatal(err)
	}
}

func run(endpoints string) error {
	conn, err := grpc.NewClient(resolver.Scheme+":///"+endpoints,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"loadBalancingConfig":[{%q:{}}]}`, balancer.Name)),
		grpc.WithChainUnaryInterceptor(retry.UnaryClientInterceptor(retry.Config{})),
		grpc.WithChainStreamInterceptor(keepalive.StreamClientInterceptor(retry.Config{})),
		grpc.WithIdleTimeout(0),
		balancer.FastReconnect(),
	)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()

	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	resp, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte("/outrigger-example/parts")})
	if err != nil {
		return err
	}
	fmt.Println("read at revision", resp.Header.Revision)
	return nil
}
