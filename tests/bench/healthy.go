package main

import (
	"context"
	"fmt"
	"log"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
)

// cell is one row of the table.
type cell struct {
	name           string
	work           work
	callers, bytes int
	// entry is how Outrigger's client is made, if not by New.
	entry string
	tls   bool
}

func (c cell) String() string {
	size := map[int]string{64: "64 B", 4 << 10: "4 KB", 1 << 20: "1 MB"}[c.bytes]
	label := fmt.Sprintf("%s, %d × %s", c.name, c.callers, size)
	if c.tls {
		label += ", TLS"
	}
	if c.entry != "" {
		label += ", " + c.entry
	}
	return label
}

func cells() (all []cell) {
	get, put := cell{name: "Get", work: getWork}, cell{name: "Put", work: putWork}
	add := func(c cell, bytes int, callers ...int) {
		for _, c.callers = range callers {
			c.bytes = bytes
			all = append(all, c)
		}
	}
	for _, c := range []cell{get, put, {name: "Txn", work: txnWork}, {name: "Range", work: rangeWork}, {name: "Watch", work: watchWork}, {name: "Lease", work: leaseWork}} {
		add(c, 64, 1, 16, 64, 512)
	}
	for _, c := range []cell{get, put} {
		add(c, 4<<10, 1, 64)
		add(c, 1<<20, 1, 16)
		for _, c.entry = range []string{"Configure", "Dial"} {
			add(c, 64, 64)
		}
		c.entry, c.tls = "", true
		add(c, 64, 1, 64)
	}
	return all
}

// target is the least ratio to clientv3 that the cell must reach.
func (c cell) target() float64 {
	switch small := c.bytes == 64; {
	case small && c.name == "Get" && c.callers == 64 && c.entry != "Configure":
		return 2.5
	case small && c.name == "Put" && c.callers == 1:
		return 1.25
	case small && c.name == "Put" && c.callers == 64:
		return 1.05
	}
	return 0.97
}

func (c cell) outrigger() load.Contender {
	switch c.entry {
	case "Configure":
		return load.Contender{Connect: func(cfg clientv3.Config) (*clientv3.Client, error) {
			cfg, err := client.Configure(cfg)
			if err != nil {
				return nil, err
			}
			return clientv3.New(cfg)
		}}
	case "Dial":
		return load.Contender{Connect: func(cfg clientv3.Config) (*clientv3.Client, error) {
			conn, err := client.Dial(cfg)
			if err != nil {
				return nil, err
			}
			cli := clientv3.NewCtxClient(context.Background())
			cli.KV = clientv3.NewKVFromKVClient(pb.NewKVClient(conn), cli)
			context.AfterFunc(cli.Ctx(), func() { _ = conn.Close() })
			return cli, nil
		}}
	}
	return load.Outrigger()
}

func measureHealthy(b *bench) {
	b.table("Work, callers × value", "clientv3, calls/s", "Tuned", "Outrigger", "clientv3 on the leader alone")
	for _, c := range cells() {
		b.measure(c.String(), func() {
			// Large writes can starve the members into an election, and the cluster is then not healthy.
			if err := b.try(func() { c.measure(b) }); err != nil {
				log.Printf("%v: %v; measuring it again", c, err)
				c.measure(b)
			}
		})
	}
	measureFirstAnswer(b)
}

func (c cell) measure(b *bench) {
	// A fresh cluster keeps one row's history from slowing the next.
	members := b.cluster(etcdtest.Config{TLS: c.tls, Flags: []string{"--quota-backend-bytes=8000000000"}})
	var teams []team
	enter := func(who load.Contender, cfg clientv3.Config) {
		cli := b.connect(who, cfg)
		teams = append(teams, newTeam(c.callers, func(caller int) func() error {
			return c.work(b.ctx, cli, fmt.Sprintf("%s/%d/%d", c.name, len(teams), caller), strings.Repeat("x", c.bytes))
		}))
	}
	for _, who := range []load.Contender{load.Stock(), load.Tuned(), c.outrigger()} {
		enter(who, direct(members))
	}
	writes := c.name == "Put" || c.name == "Txn"
	if writes { // this shows the most that routing them can gain
		enter(load.Stock(), direct(members, must(members.Leader(b.ctx))))
	}
	turn := 25*time.Millisecond + time.Duration(c.callers)*200*time.Microsecond
	rate, ratios := race{turn: turn, rounds: 7, duration: b.cell}.run(teams...)
	var onLeader string
	if writes {
		onLeader = text(ratios[3])
	}
	b.row(c, whole(rate), ratios[1], b.judge(ratios[2] >= c.target(), ratios[2]), onLeader)
}

func measureFirstAnswer(b *bench) {
	c := b.cluster(etcdtest.Config{})
	var times [3][]float64
	for range 101 {
		for i, who := range []load.Contender{load.Stock(), load.Tuned(), load.Outrigger()} {
			b.step("the first answer", func() {
				start := time.Now()
				must(b.connect(who, direct(c)).Get(b.ctx, "key"))
				times[i] = append(times[i], time.Since(start).Seconds()*1000)
			})
			b.sleep(5 * time.Millisecond) // the servers are still closing the connections
		}
	}
	stock, ours := median(times[0]), median(times[2])
	b.table("", "clientv3", "Tuned", "Outrigger")
	b.row("From `New` to the first answer, ms", stock, median(times[1]), b.judge(stock/ours >= 0.97, ours))
}
