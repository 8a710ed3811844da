package etcdtest_test

import (
	"context"
	"fmt"
	"log"

	"github.com/outrigger/outrigger/etcdtest"
)

// In a test, etcdtest.New(t, etcdtest.Config{}) takes the place of Start and Close.
func Example() {
	ctx := context.Background()
	cluster, err := etcdtest.Start(ctx, etcdtest.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()

	old, err := cluster.Leader(ctx)
	if err != nil {
		log.Fatal(err)
	}
	old.Isolate()
	next, err := cluster.Leader(ctx)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("another member leads:", next != old)
	fmt.Println("healed:", cluster.Heal(ctx) == nil)
	// Output:
	// another member leads: true
	// healed: true
}
