package main

import (
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
)

func measureCost(b *bench) {
	c := b.cluster(etcdtest.Config{})
	b.table("", "clientv3", "Outrigger")
	for _, w := range []cell{{name: "Get", work: getWork}, {name: "Put", work: putWork}, {name: "Txn", work: txnWork}} {
		theirs, ours := callCost(b, c, load.Stock(), w.work), callCost(b, c, load.Outrigger(), w.work)
		b.row("Allocations per "+w.name, decimals(1, theirs.allocations), b.judge(ours.allocations <= theirs.allocations, decimals(1, ours.allocations)))
		b.row("CPU per "+w.name+", µs", whole(theirs.cpu), whole(ours.cpu))
	}
	for _, watching := range []bool{false, true} {
		theirs, ours := clientCost(b, c, load.Stock(), watching), clientCost(b, c, load.Outrigger(), watching)
		kind, quietLimit := "a quiet client", 0.2
		if watching {
			kind, quietLimit = "a client with a watch and a lease", 0.6
		}
		b.row("Memory of "+kind+", KB", whole(theirs.kilobytes), b.judge(ours.kilobytes <= 1.25*theirs.kilobytes, whole(ours.kilobytes)))
		b.row("Goroutines of "+kind, whole(theirs.goroutines), whole(ours.goroutines))
		b.row("Requests/s from "+kind, theirs.requests, b.judge(ours.requests <= quietLimit, ours.requests))
	}
}

type perCall struct{ allocations, cpu float64 }

func callCost(b *bench, c *etcdtest.Cluster, who load.Contender, w work) (cost perCall) {
	const warmUp, calls = 500, 5000
	b.step(who.Name, func() {
		call := w(b.ctx, b.connect(who, direct(c)), "cost", strings.Repeat("x", 64))
		for range warmUp {
			check(call())
		}
		before := spent()
		for range calls {
			check(call())
		}
		after := spent()
		cost = perCall{(after.allocations - before.allocations) / calls, (after.cpu - before.cpu) / calls}
	})
	return cost
}

// spent returns the process's allocations and microseconds of CPU so far.
func spent() perCall {
	var stats runtime.MemStats
	var usage syscall.Rusage
	runtime.ReadMemStats(&stats)
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return perCall{float64(stats.Mallocs), float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1000}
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

func clientCost(b *bench, c *etcdtest.Cluster, who load.Contender, watching bool) (cost perClient) {
	const clients, quiet, window = 100, 10 * time.Second, 15 * time.Second
	const received = "grpc_server_msg_received_total" // unary requests and the messages on streams
	b.step(who.Name, func() {
		bytesBefore, goroutinesBefore := footprint()
		for range clients {
			cli := b.connect(who, direct(c))
			for range 6 {
				must(cli.Get(b.ctx, "key"))
			}
			if watching {
				cli.Watch(b.ctx, "key")
				must(cli.KeepAlive(b.ctx, must(cli.Grant(b.ctx, 600)).ID))
			}
		}
		b.sleep(quiet) // the last client's first probes, and those that slow down
		before := b.metric(c, received)
		b.sleep(window)
		requests := b.metric(c, received) - before
		bytes, goroutines := footprint()
		cost = perClient{(bytes - bytesBefore) / clients / 1024, (goroutines - goroutinesBefore) / clients, requests / clients / window.Seconds()}
	})
	return cost
}
