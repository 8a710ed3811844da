package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/tests/load"
)

// throughputValue is the size of the values in this section.
const throughputValue = 256

// listWork reads n keys under a prefix: the caller's own, or one that all share.
func listWork(n int, shared bool) work {
	return func(ctx context.Context, cli *clientv3.Client, key, value string) func() error {
		prefix := key + "/"
		if shared {
			prefix = "list/"
		}
		if !shared || strings.HasSuffix(key, "/0") {
			for ops := range slices.Chunk(puts(prefix, n, value), 100) {
				must(cli.Txn(ctx).Then(ops...).Commit())
			}
		}
		return func() error {
			resp, err := cli.Get(ctx, prefix, clientv3.WithPrefix())
			if err == nil && len(resp.Kvs) != n {
				return errors.New("a list returned the wrong keys")
			}
			return err
		}
	}
}

func measureThroughput(b *bench) {
	batched := client.WithWriteBatching()
	b.table("Work", "clientv3, calls/s", "Outrigger", "Target")
	for _, row := range []struct {
		name    string
		work    work
		callers int
		opts    []client.Option
		auth    bool
		target  float64
	}{
		{"Get, 64 callers", getWork, 64, nil, false, 3},
		{"Get, 512 callers", getWork, 512, nil, false, 4.5},
		{"Range of 10 keys, 64 callers", listWork(10, false), 64, nil, false, 2},
		{"The same list of 1,000 keys, 64 callers", listWork(1000, true), 64, nil, false, 3},
		{"Put, 64 callers, batched", putWork, 64, []client.Option{batched}, false, 3},
		{"Put, 64 callers, batched and exactly-once", putWork, 64, []client.Option{batched, client.WithExactlyOnceWrites("receipts")}, false, 2.5},
		{"Put, 1 caller, batched", putWork, 1, []client.Option{batched}, false, 0.97},
		{"Get, 1 caller, auth", getWork, 1, nil, true, 0.97},
		{"Get, 64 callers, auth", getWork, 64, nil, true, 0.97},
		{"Put, 64 callers, auth", putWork, 64, nil, true, 0.97},
	} {
		b.measure(row.name, func() {
			c := b.cluster(etcdtest.Config{Flags: []string{"--quota-backend-bytes=8000000000"}})
			cfg := direct(c)
			if row.auth {
				check(errors.Join(c.AddUser(b.ctx, "user", "password", "keys/"), c.EnableAuth(b.ctx)))
				cfg.Username, cfg.Password = "user", "password"
			}
			var teams []team
			for i, who := range []load.Contender{load.Stock(), load.Outrigger(row.opts...)} {
				cli := b.connect(who, cfg)
				teams = append(teams, newTeam(row.callers, func(caller int) func() error {
					return row.work(b.ctx, cli, fmt.Sprintf("keys/%d/%d", i, caller), strings.Repeat("x", throughputValue))
				}))
			}
			rate, ratios := race{turn: 100*time.Millisecond + time.Duration(row.callers)*400*time.Microsecond, rounds: 11, duration: b.cell}.run(teams...)
			b.row(row.name, whole(rate), b.judge(ratios[1] >= row.target, ratios[1]), row.target)
		})
	}
	b.table("Gets over a round trip of", "Callers", "Rate, against clientv3")
	for _, roundTrip := range []time.Duration{2 * time.Millisecond, 80 * time.Millisecond} {
		for _, callers := range []int{4, 64} {
			b.measure(fmt.Sprint("distant ", roundTrip, callers), func() { measureDistant(b, roundTrip, callers) })
		}
	}
}

// measureDistant has callers that pause at random, so that they do not fall into step.
func measureDistant(b *bench, roundTrip time.Duration, callers int) {
	c := b.cluster(etcdtest.Config{})
	var teams []team
	for _, m := range c.Members() {
		m.Delay(roundTrip / 2)
	}
	must(c.Admin().Txn(b.ctx).Then(puts("key/", callers, strings.Repeat("x", throughputValue))...).Commit())
	for _, cli := range []*clientv3.Client{b.connect(load.Stock(), relayed(c)), b.ready(relayed(c))} {
		teams = append(teams, newTeam(callers, func(caller int) func() error {
			return func() error {
				time.Sleep(backoff.Within(roundTrip / 8))
				return errorOf(cli.Get(b.ctx, fmt.Sprint("key/", caller)))
			}
		}))
	}
	_, ratios := race{turn: 100*time.Millisecond + 5*roundTrip, rounds: 7, duration: b.cell}.run(teams...)
	b.row(roundTrip, callers, b.judge(ratios[1] >= 0.97, ratios[1]))
}
