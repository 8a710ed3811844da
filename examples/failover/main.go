// Failover shows what a failing etcd member does to clientv3 and to Outrigger.
//
// It starts three real etcd members on loopback, puts both clients under the
// same load, breaks one member after another, and prints what it measured.
//
//	go run ./examples/failover
//	go run ./examples/failover -faults leader-frozen,follower-mute -hold 10s
//	go run ./examples/failover -help
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	os.Exit(run())
}

func run() (exitCode int) {
	opts, err := parseOptions(os.Args[1:], os.Stdout)
	if errors.Is(err, flag.ErrHelp) {
		return 0
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "failover:", err)
		return 2
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	switch err := runDemo(ctx, opts, os.Stdout); {
	case ctx.Err() != nil:
		fmt.Fprintln(os.Stderr, "failover: interrupted")
		return 130
	case err != nil:
		fmt.Fprintln(os.Stderr, "failover:", err)
		return 1
	}
	return 0
}
