package main

import (
	"context"
	"errors"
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
func (c cell) target(batching bool) float64 {
	switch small := c.bytes == 64; {
	case small && c.name == "Get" && c.callers == 64 && batching:
		return 2.5
	case small && c.name == "Put" && c.callers == 1:
		return 1.25
	case small && c.name == "Put" && c.callers == 64:
		return 1.05
	}
	return 0.97
}

func (c cell) outrigger(opts ...client.Option) contender {
	switch c.entry {
	case "Configure":
		return contender{connect: func(cfg clientv3.Config) (*clientv3.Client, error) {
			cfg, err := client.Configure(cfg, opts...)
			if err != nil {
				return nil, err
			}
			return clientv3.New(cfg)
		}}
	case "Dial":
		return contender{connect: func(cfg clientv3.Config) (*clientv3.Client, error) {
			conn, err := client.Dial(cfg, opts...)
			if err != nil {
				return nil, err
			}
			cli := clientv3.NewCtxClient(context.Background())
			cli.KV = clientv3.NewKVFromKVClient(pb.NewKVClient(conn), cli)
			context.AfterFunc(cli.Ctx(), func() { _ = conn.Close() })
			return cli, nil
		}}
	}
	return outrigger(opts...)
}

func measureHealthy(ctx context.Context, opts options, p *page) error {
	p.table("Work, callers × value", "clientv3, calls/s", "Tuned", "Outrigger", "With batching", "clientv3 on the leader alone")
	for _, c := range cells() {
		if !opts.cells.MatchString(c.String()) {
			continue
		}
		rate, ratios, err := c.measure(ctx, opts.cell)
		if err != nil && ctx.Err() == nil {
			// Large writes can starve the members into an election, and the cluster is then not healthy.
			log.Printf("%v: %v; measuring it again", c, err)
			rate, ratios, err = c.measure(ctx, opts.cell)
		}
		if err != nil {
			return fmt.Errorf("%v: %w", c, err)
		}
		row := []any{c, fmt.Sprintf("%.0f", rate), fmt.Sprintf("%.2f", ratios[1]), p.judge(ratios[2] >= c.target(false), "%.2f", ratios[2]), "", ""}
		switch c.name {
		case "Get":
			row[4] = p.judge(ratios[3] >= c.target(true), "%.2f", ratios[3])
		case "Put", "Txn":
			row[5] = fmt.Sprintf("%.2f", ratios[3])
		}
		p.row(row...)
	}
	return measureFirstAnswer(ctx, p)
}

// measure returns clientv3's rate, and each contender's median ratio to it.
func (c cell) measure(ctx context.Context, duration time.Duration) (rate float64, ratios []float64, err error) {
	// A fresh cluster keeps one row's history from slowing the next.
	members, err := etcdtest.Start(ctx, etcdtest.Config{TLS: c.tls, Flags: []string{"--quota-backend-bytes=8000000000"}})
	if err != nil {
		return 0, nil, err
	}
	defer members.Close()
	contenders := []contender{stock(), tuned(), c.outrigger()}
	switch c.name {
	case "Get": // the option touches no other call
		contenders = append(contenders, c.outrigger(client.WithReadBatching()))
	case "Put", "Txn":
		leader, err := members.Leader(ctx)
		if err != nil {
			return 0, nil, err
		}
		contenders = append(contenders, stockOn(leader))
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var runners []func(int)
	for i, contender := range contenders {
		cli, err := contender.connect(direct(members))
		if err != nil {
			return 0, nil, err
		}
		defer cli.Close()
		calls := make([]func() error, c.callers)
		for caller := range calls {
			if calls[caller], err = c.work(ctx, cli, fmt.Sprintf("%s/%d/%d", c.name, i, caller), strings.Repeat("x", c.bytes)); err != nil {
				return 0, nil, err
			}
		}
		runners = append(runners, func(caller int) {
			if err := calls[caller](); err != nil {
				fail(err)
			}
		})
	}
	turn := 25*time.Millisecond + time.Duration(c.callers)*200*time.Microsecond
	rate, ratios = load.Race{Callers: c.callers, Turn: turn, Rounds: 7, Duration: duration}.Run(runners...)
	return rate, ratios, context.Cause(ctx)
}

func measureFirstAnswer(ctx context.Context, p *page) error {
	c, err := etcdtest.Start(ctx, etcdtest.Config{})
	if err != nil {
		return err
	}
	defer c.Close()
	contenders := []contender{stock(), tuned(), outrigger()}
	times := make([][]float64, len(contenders))
	for range 101 {
		for i, contender := range contenders {
			start := time.Now()
			cli, err := contender.connect(direct(c))
			if err != nil {
				return err
			}
			_, err = cli.Get(ctx, "key")
			times[i] = append(times[i], time.Since(start).Seconds()*1000)
			if err := errors.Join(err, cli.Close()); err != nil {
				return err
			}
			time.Sleep(5 * time.Millisecond) // the servers are still closing the connections
		}
	}
	p.table("", "clientv3", "Tuned", "Outrigger")
	p.row("From `New` to the first answer, ms", fmt.Sprintf("%.2f", load.Median(times[0])), fmt.Sprintf("%.2f", load.Median(times[1])),
		p.judge(load.Median(times[0])/load.Median(times[2]) >= 0.97, "%.2f", load.Median(times[2])))
	return nil
}
