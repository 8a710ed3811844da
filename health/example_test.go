package health_test

import (
	"fmt"

	"github.com/outrigger/outrigger/health"
)

func ExampleSnapshot() {
	// client.Health returns one, and so does the hook StateChanged.
	s := health.Snapshot{Quorum: health.Proven, Members: []health.Member{
		{Endpoint: "etcd-1:2379", Role: health.RoleLeader, State: health.Healthy},
		{Endpoint: "etcd-2:2379", Role: health.RoleFollower, State: health.Unreachable, Reason: "connection refused"},
	}}
	fmt.Println(s)
	for _, m := range s.Members {
		if m.State.Out() {
			fmt.Println("a", m.Role, "is out")
		}
	}
	// Output:
	// quorum proven; etcd-1:2379 healthy; etcd-2:2379 unreachable (connection refused)
	// a follower is out
}
