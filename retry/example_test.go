package retry_test

import (
	"context"
	"fmt"
	"log"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/retry"
)

func ExampleOutcomeOf() {
	fmt.Println(retry.OutcomeOf(nil))
	fmt.Println(retry.OutcomeOf(fmt.Errorf("saving: %w", rpctypes.ErrNoLeader)))
	fmt.Println(retry.OutcomeOf(context.DeadlineExceeded))
	// Output:
	// applied
	// not applied
	// outcome unknown
}

func ExampleWithRecorder() {
	var cli *clientv3.Client // from client.New
	ctx, recorder := retry.WithRecorder(context.Background())
	if _, err := cli.Put(ctx, "greeting", "hello"); err != nil {
		record := recorder.Last()
		log.Print(record.Outcome, record.Cluster)
		for _, attempt := range record.Attempts {
			log.Print(attempt.Endpoint, attempt.Err)
		}
	}
}

func ExampleUnaryClientInterceptor() {
	conn, err := grpc.NewClient("outrigger:///etcd-1:2379,etcd-2:2379,etcd-3:2379",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"loadBalancingConfig":[{%q:{}}]}`, balancer.Name)),
		grpc.WithChainUnaryInterceptor(retry.UnaryClientInterceptor(retry.Config{MaxAttempts: 10, MonotonicReads: true})),
	)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
}
