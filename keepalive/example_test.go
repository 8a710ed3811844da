package keepalive_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/keepalive"
	"github.com/outrigger/outrigger/retry"
)

func ExampleStreamClientInterceptor() {
	conn, err := grpc.NewClient("outrigger:///etcd-1:2379,etcd-2:2379,etcd-3:2379",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"loadBalancingConfig":[{%q:{}}]}`, balancer.Name)),
		grpc.WithChainStreamInterceptor(keepalive.StreamClientInterceptor(retry.Config{}, keepalive.ForClientv3())),
		grpc.WithKeepaliveParams(keepalive.Pings()),
	)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	watcher := clientv3.NewWatchFromWatchClient(pb.NewWatchClient(conn), nil)
	defer watcher.Close()
	for resp := range watcher.Watch(context.Background(), "jobs/", clientv3.WithPrefix()) {
		if err := resp.Err(); errors.Is(err, keepalive.ErrHistoryRewound) || errors.Is(err, keepalive.ErrClusterChanged) {
			log.Print("the cluster was restored; read afresh")
		}
	}
}
