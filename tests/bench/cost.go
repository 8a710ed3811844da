package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
)

func measureCost(ctx context.Context, _ options, p *page) error {
	c, err := etcdtest.Start(ctx, etcdtest.Config{})
	if err != nil {
		return err
	}
	defer c.Close()
	p.table("", "clientv3", "Outrigger")
	for _, w := range []cell{{name: "Get", work: getWork}, {name: "Put", work: putWork}, {name: "Txn", work: txnWork}} {
		theirs, errTheirs := callCost(ctx, c, stock(), w.work)
		ours, errOurs := callCost(ctx, c, outrigger(), w.work)
		if err := errors.Join(errTheirs, errOurs); err != nil {
			return err
		}
		p.row("Allocations per "+w.name, fmt.Sprintf("%.1f", theirs.allocations), p.judge(ours.allocations <= theirs.allocations, "%.1f", ours.allocations))
		p.row("CPU per "+w.name+", µs", fmt.Sprintf("%.0f", theirs.cpu), fmt.Sprintf("%.0f", ours.cpu))
	}
	for _, watching := range []bool{false, true} {
		theirs, errTheirs := clientCost(ctx, c, stock(), watching)
		ours, errOurs := clientCost(ctx, c, outrigger(), watching)
		if err := errors.Join(errTheirs, errOurs); err != nil {
			return err
		}
		kind, quietLimit := "a quiet client", 0.2
		if watching {
			kind, quietLimit = "a client with a watch and a lease", 3
		}
		p.row("Memory of "+kind+", KB", fmt.Sprintf("%.0f", theirs.kilobytes), p.judge(ours.kilobytes <= 1.25*theirs.kilobytes, "%.0f", ours.kilobytes))
		p.row("Goroutines of "+kind, fmt.Sprintf("%.0f", theirs.goroutines), fmt.Sprintf("%.0f", ours.goroutines))
		p.row("Requests/s from "+kind, fmt.Sprintf("%.2f", theirs.requests), p.judge(ours.requests <= quietLimit, "%.2f", ours.requests))
	}
	return nil
}

type perCall struct{ allocations, cpu float64 }

func callCost(ctx context.Context, c *etcdtest.Cluster, who contender, w work) (perCall, error) {
	cli, err := who.connect(direct(c))
	if err != nil {
		return perCall{}, err
	}
	defer cli.Close()
	call, err := w(ctx, cli, "cost", strings.Repeat("x", 64))
	const warmUp, calls = 500, 5000
	var before, after runtime.MemStats
	var cpuBefore time.Duration
	for i := 0; i < warmUp+calls && err == nil; i++ {
		if i == warmUp {
			runtime.ReadMemStats(&before)
			cpuBefore = cpuTime()
		}
		err = call()
	}
	runtime.ReadMemStats(&after)
	return perCall{float64(after.Mallocs-before.Mallocs) / calls, float64((cpuTime() - cpuBefore).Microseconds()) / calls}, err
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // fails only on bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

type perClient struct{ kilobytes, goroutines, requests float64 }

// footprint returns the live heap and stacks in bytes, and the number of goroutines.
func footprint() (bytes, goroutines float64) {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the first only ages what pools hold
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc + stats.StackInuse), float64(runtime.NumGoroutine())
}

func clientCost(ctx context.Context, c *etcdtest.Cluster, who contender, watching bool) (perClient, error) {
	const clients, quiet = 100, 10 * time.Second
	bytesBefore, goroutinesBefore := footprint()
	for range clients {
		cli, err := who.connect(direct(c))
		if err != nil {
			return perClient{}, err
		}
		defer cli.Close()
		if err := use(ctx, cli, watching); err != nil {
			return perClient{}, err
		}
	}
	time.Sleep(time.Second) // the last client's first probes
	before, errBefore := messagesReceived(ctx, c)
	time.Sleep(quiet)
	after, errAfter := messagesReceived(ctx, c)
	bytes, goroutines := footprint()
	return perClient{(bytes - bytesBefore) / clients / 1024, (goroutines - goroutinesBefore) / clients, (after - before) / clients / quiet.Seconds()},
		errors.Join(errBefore, errAfter)
}

func use(ctx context.Context, cli *clientv3.Client, watching bool) error {
	for range 6 {
		if _, err := cli.Get(ctx, "key"); err != nil {
			return err
		}
	}
	if !watching {
		return nil
	}
	cli.Watch(ctx, "key")
	lease, err := cli.Grant(ctx, 60)
	if err == nil {
		_, err = cli.KeepAlive(ctx, lease.ID)
	}
	return err
}

// messagesReceived counts unary requests and the messages on streams, as the members do.
func messagesReceived(ctx context.Context, c *etcdtest.Cluster) (sum float64, err error) {
	for _, m := range c.Members() {
		n, err := m.Metric(ctx, "grpc_server_msg_received_total")
		if err != nil {
			return 0, err
		}
		sum += n
	}
	return sum, nil
}
