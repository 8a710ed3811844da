package tests

import (
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
)

// Most of these tests wait, so many more fit than there are cores. Each reserves
// what it uses, in percent of a core, and starts when that much is free.
const (
	// quiet is for a cluster with a few calls. It is what startCluster reserves by default.
	quiet = 15
	// busy is for a steady load of about a hundred calls a second.
	busy = 30
	// heavy is for more calls, or more members.
	heavy = 50
	// flatOut is for a caller that never waits.
	flatOut = 80
)

var cpu = struct {
	// A test takes queue and then front, and one that is long takes front alone.
	queue, front sync.Mutex
	used         chan struct{}
	reserved     sync.Map // by testing.TB
}{used: make(chan struct{}, capacity())}

func capacity() int {
	percent := 100 * runtime.GOMAXPROCS(0)
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return percent / 2 // the clients and the relays then cost several times as much
	}
	return percent
}

// reserve waits for the test's share of the CPU. Only a test's first reservation counts.
func reserve(tb testing.TB, share int) {
	if _, again := cpu.reserved.Load(tb); again {
		return
	}
	cpu.queue.Lock()
	defer cpu.queue.Unlock()
	reserveFirst(tb, share)
}

// reserveFirst goes to the front of the queue. It is for long tests, which would otherwise end last and alone.
func reserveFirst(tb testing.TB, share int) {
	cpu.reserved.Store(tb, true)
	share = min(share, cap(cpu.used))
	cpu.front.Lock()
	defer cpu.front.Unlock()
	for range share {
		cpu.used <- struct{}{}
	}
	tb.Cleanup(func() {
		for range share {
			<-cpu.used
		}
	})
}

// thriftyMember keeps etcd from spinning for work and from collecting its small heap all the time.
func thriftyMember(string) []string { return []string{"GOMAXPROCS=1", "GOGC=400"} }
