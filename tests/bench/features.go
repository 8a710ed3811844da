package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/lock"
	"github.com/outrigger/outrigger/tests/load"
)

func measureFeatures(b *bench) {
	b.measure("exactly-once", func() { measureExactlyOnce(b) })
	b.measure("locks", func() { measureLocks(b) })
	b.measure("proxy", func() { measureProxy(b) })
	b.table("Callers that Get 1 MB", "Keys", "`etcd grpc-proxy`, MB resident", "`outrigger proxy`")
	for _, row := range [][2]int{{16, 16}, {64, 64}, {64, 1}} {
		b.measure("memory", func() { measureProxyMemory(b, row[0], row[1]) })
	}
}

// judgeRatio races two teams, and judges the throughput of ours against that of theirs.
func judgeRatio(b *bench, callers int, target float64, theirs, ours func(caller int) func() error) string {
	_, ratios := race{turn: time.Duration(30+5*callers) * time.Millisecond, rounds: 41}.run(newTeam(callers, theirs), newTeam(callers, ours))
	return b.judge(ratios[1] >= target, ratios[1])
}

func measureExactlyOnce(b *bench) {
	c := b.cluster(etcdtest.Config{})
	put := func(cli *clientv3.Client) func(int) func() error {
		return func(caller int) func() error {
			return putWork(b.ctx, cli, fmt.Sprint("key/", caller), strings.Repeat("x", 256))
		}
	}
	plain, once := put(b.ready(relayed(c))), put(b.ready(relayed(c), client.WithExactlyOnceWrites("receipts")))
	b.printf("\n## Exactly-once writes\n")
	b.table("Callers", "Puts, against the same client without the option")
	for _, callers := range []int{1, 16, 64} {
		b.row(callers, judgeRatio(b, callers, 0.7, plain, once))
	}
}

func measureLocks(b *bench) {
	cli := b.connect(load.Stock(), relayed(b.cluster(etcdtest.Config{})))
	theirs := func(int) func() error {
		mutex := concurrency.NewMutex(must(concurrency.NewSession(cli)), "theirs")
		return func() error { return errors.Join(mutex.Lock(b.ctx), mutex.Unlock(b.ctx)) }
	}
	ours := func(int) func() error {
		session := must(lock.NewSession(cli, time.Minute))
		return func() error {
			held, err := session.Lock(b.ctx, "ours")
			if err != nil {
				return err
			}
			return held.Release(b.ctx)
		}
	}
	b.printf("\n## Locks\n")
	b.table("Parties", "Holds, against `concurrency.Mutex`")
	for _, parties := range []int{1, 4, 32} {
		b.row(parties, judgeRatio(b, parties, 1, theirs, ours))
	}
}

func measureProxy(b *bench) {
	c := b.cluster(etcdtest.Config{})
	through := func(endpoint string) *clientv3.Client {
		return connectFleet(b, 1, load.Stock(), clientv3.Config{Endpoints: []string{endpoint}})[0]
	}
	ownAddress, _ := startProxy(b, c)
	theirs, ours := through(must(c.StartGRPCProxy(b.ctx))), through(ownAddress)
	b.printf("\n## The proxy\n")
	b.table("Callers", "Linearizable Gets, against `etcd grpc-proxy`", "Puts")
	for _, callers := range []int{1, 64} {
		ratio := func(w work, target float64) string {
			through := func(cli *clientv3.Client) func(int) func() error {
				return func(caller int) func() error {
					return w(b.ctx, cli, fmt.Sprint("key/", caller), strings.Repeat("x", throughputValue))
				}
			}
			return judgeRatio(b, callers, target, through(theirs), through(ours))
		}
		b.row(callers, ratio(getWork, map[int]float64{1: 1, 64: 2.5}[callers]), ratio(putWork, 1))
	}
}

// measureProxyMemory has each caller read a large value of its own, or all the same one, through new proxies.
func measureProxyMemory(b *bench, callers, keys int) {
	c := b.cluster(etcdtest.Config{})
	for key := range keys {
		must(c.Admin().Put(b.ctx, fmt.Sprint(key), strings.Repeat("x", 1<<20)))
	}
	peak := func(endpoint, metrics string) (megabytes float64) {
		cli := connectFleet(b, 1, load.Stock(), clientv3.Config{Endpoints: []string{endpoint}})[0]
		readers := newTeam(callers, func(caller int) func() error {
			return func() error { return errorOf(cli.Get(b.ctx, fmt.Sprint(caller%keys))) }
		})
		for range 10 {
			readers.rate(400 * time.Millisecond)
			megabytes = max(megabytes, residentBytes(metrics)/(1<<20))
		}
		return megabytes
	}
	etcds := must(c.StartGRPCProxy(b.ctx))
	theirs, ours := peak(etcds, etcds), peak(startProxy(b, c))
	b.row(callers, keys, whole(theirs), b.judge(ours <= theirs, whole(ours)))
}

func residentBytes(url string) float64 {
	resp, err := http.Get(url + "/metrics")
	check(err)
	defer resp.Body.Close()
	_, rest, _ := strings.Cut(string(must(io.ReadAll(resp.Body))), "\nprocess_resident_memory_bytes ")
	value, _, _ := strings.Cut(rest, "\n")
	return must(strconv.ParseFloat(value, 64))
}

// startProxy runs "outrigger proxy" in a process of its own, as etcd's does, and returns its address and the URL of its metrics.
func startProxy(b *bench, c *etcdtest.Cluster) (address, metrics string) {
	dir := must(os.MkdirTemp("", "outrigger-bench-"))
	b.cleanup(func() { _ = os.RemoveAll(dir) })
	build := exec.CommandContext(b.ctx, "go", "build", "-o", dir, "github.com/outrigger/outrigger/cmd/outrigger")
	build.Stderr = os.Stderr
	check(build.Run())
	free, web := must(net.Listen("tcp", "127.0.0.1:0")), must(net.Listen("tcp", "127.0.0.1:0"))
	check(errors.Join(free.Close(), web.Close()))
	proxy := exec.Command(filepath.Join(dir, "outrigger"), "proxy",
		"--endpoints="+strings.Join(c.Endpoints(), ","), "--listen-addr="+free.Addr().String(), "--metrics-addr="+web.Addr().String())
	check(proxy.Start())
	b.cleanup(func() { _, _ = proxy.Process.Kill(), proxy.Wait() })
	return free.Addr().String(), "http://" + web.Addr().String()
}
