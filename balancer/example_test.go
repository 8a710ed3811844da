package balancer_test

import (
	"fmt"
	"log"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/resolver"
)

// The balancer on a connection of your own, without the interceptors.
func Example() {
	conn, err := grpc.NewClient(resolver.Scheme+":///etcd-1:2379,etcd-2:2379,etcd-3:2379",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"loadBalancingConfig":[{%q:{}}]}`, balancer.Name)),
		grpc.WithIdleTimeout(0),
		balancer.FastReconnect(),
	)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
}

// sameZone reads from one endpoint while that is fit.
type sameZone struct{ endpoint string }

func (z sameZone) Pick(call balancer.Call, candidates []balancer.Candidate) int {
	near := slices.IndexFunc(candidates, func(c balancer.Candidate) bool { return c.Endpoint == z.endpoint })
	if call.Need == balancer.Write || near < 0 {
		return balancer.Default().Pick(call, candidates)
	}
	return near
}

func ExamplePolicy() {
	candidates := []balancer.Candidate{{Endpoint: "a", Writer: true}, {Endpoint: "b"}, {Endpoint: "c"}}
	for _, policy := range []balancer.Policy{balancer.Default(), balancer.RoundRobin(), balancer.LeaderOnly(), sameZone{"c"}} {
		read := policy.Pick(balancer.Call{Need: balancer.Read, Turn: 1}, candidates)
		write := policy.Pick(balancer.Call{Need: balancer.Write, Turn: 1}, candidates)
		fmt.Println("read on", candidates[read].Endpoint, "write on", candidates[write].Endpoint)
	}
	// Output:
	// read on b write on a
	// read on b write on b
	// read on a write on a
	// read on c write on a
}
