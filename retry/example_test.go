package retry_test

import (
	"context"
	"fmt"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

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
