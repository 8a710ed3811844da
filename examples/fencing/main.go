// Command fencing repeats Jepsen's experiment on etcd's locks: five workers add elements
// to one set by read-modify-write, under a lock with a 2 s lease, and some holders are
// paused for longer than that. It counts the acknowledged updates that get lost with
// concurrency.Mutex and with Outrigger's lock, and fails if the latter loses any.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"sync"
	"text/tabwriter"
	"time"

	"github.com/outrigger/outrigger/etcdtest"
)

func main() {
	log.SetFlags(0)
	duration := flag.Duration("duration", 25*time.Second, "how long the workers run")
	flag.Parse()
	if err := run(*duration); err != nil {
		log.Fatal(err)
	}
}

func run(duration time.Duration) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	c, err := etcdtest.Start(ctx, etcdtest.Config{})
	if err != nil {
		return err
	}
	defer c.Close()

	fmt.Printf("%d workers per lock for %v; lease %v; holders are paused for %v now and then.\n\n", workers, duration, ttl, pauseLength)
	theirs := &experiment{name: "concurrency.Mutex", newLocker: newMutexLocker}
	ours := &experiment{name: "lock", newLocker: newFencedLocker}
	var both sync.WaitGroup
	var errs [2]error
	for i, e := range []*experiment{theirs, ours} {
		both.Go(func() { errs[i] = e.run(ctx, c, duration) })
	}
	both.Wait()
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}

	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintln(table, "\tpauses\tacknowledged\trefused\tlost\t")
	for _, e := range []*experiment{theirs, ours} {
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t\n", e.name, e.pauses, len(e.acknowledged), e.refused, e.lost)
	}
	if err := table.Flush(); err != nil {
		return err
	}
	switch {
	case ours.lost > 0:
		return fmt.Errorf("lock lost %d acknowledged updates", ours.lost)
	case len(ours.acknowledged) == 0 || ours.pauses == 0:
		return errors.New("the run was too short to show anything")
	}
	return nil
}
