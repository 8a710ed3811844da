package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
	"github.com/outrigger/outrigger/tests/round"
)

func measureLeases(b *bench) {
	b.printf("\n## 1000 leases of 5 s\n\nEach fault lasts %v.\n", b.hold)
	b.table("Fault", "Renewals go to", "Lost during the fault", "Lost on healing")
	for _, fault := range []struct {
		name   string
		inject func(*etcdtest.Member) error
	}{
		{"killed", (*etcdtest.Member).Kill},
		{"frozen", (*etcdtest.Member).Freeze},
		{"isolated", func(m *etcdtest.Member) error { m.Isolate(); return nil }},
	} {
		for _, roles := range [][2]string{{"follower", "that follower"}, {"leader", "the leader"}, {"leader", "a follower"}} {
			name, renewer := roles[0]+" "+fault.name, roles[1]
			b.measure(name, func() {
				during, after := leasesLost(b, roles[0] == "leader", strings.HasSuffix(renewer, "follower"), fault.inject)
				b.row(name, renewer, b.judge(during == 0, during), b.judge(after == 0, after))
			})
		}
	}
	b.printf("\n## %d leases of %d s\n", b.leases, longTTL)
	b.table("Client", "Lost before the leader is killed", "Lost in all")
	for _, who := range []load.Contender{load.Stock(), load.Outrigger()} {
		b.measure(who.Name, func() { outliveTheLeader(b, who) })
	}
}

func leasesLost(b *bench, hitLeader, onFollower bool, inject func(*etcdtest.Member) error) (during, after int) {
	c := b.cluster(etcdtest.Config{})
	leader, cfg := must(c.Leader(b.ctx)), relayed(c)
	cfg.Endpoints = slices.DeleteFunc(cfg.Endpoints, func(endpoint string) bool { return onFollower && endpoint == leader.Endpoint() })
	cli := b.ready(cfg)
	leases := must(load.HoldLeases(b.bounded(), cli, "leases/", 1000))
	defer leases.Close()
	lost := func() int {
		check(leases.Audit(b.bounded(), cli))
		return leases.Lost(time.Time{}, time.Time{})
	}
	victim := renewingMember(b, c, cli)
	if onFollower == (victim == leader) {
		check(errors.New("the renewals go to a member of the wrong role"))
	}
	if hitLeader {
		victim = leader
	}
	must(round.Script{
		Inject: func(context.Context, *etcdtest.Cluster) (*etcdtest.Member, error) { return victim, inject(victim) },
		During: func(context.Context, round.Record) error {
			b.sleep(b.hold)
			during = lost()
			return nil
		},
	}.Play(b.ctx, c))
	renewingMember(b, c, cli)
	return during, lost() - during
}

// renewingMember waits for a renewal on the client's one lease stream, and says who answered.
func renewingMember(b *bench, c *etcdtest.Cluster, cli *clientv3.Client) *etcdtest.Member {
	ctx, cancel := context.WithCancel(b.bounded())
	defer cancel()
	renewal, members := <-must(cli.KeepAlive(ctx, must(cli.Grant(ctx, 60)).ID)), c.Members()
	if renewal == nil {
		check(errors.New("a new lease was not renewed"))
	}
	return members[slices.IndexFunc(members, func(m *etcdtest.Member) bool { return m.ID() == renewal.MemberId })]
}

// longTTL is in seconds.
const longTTL = 15

func outliveTheLeader(b *bench, who load.Contender) {
	const granters = 50
	c := b.cluster(etcdtest.Config{})
	cli := b.connect(who, relayed(c))
	var asked, closed atomic.Int64
	var granting sync.WaitGroup
	errs := make([]error, granters)
	for i := range errs {
		granting.Go(func() {
			for errs[i] == nil && asked.Add(1) <= int64(b.leases) {
				errs[i] = keepLease(b.ctx, cli, &closed)
			}
		})
	}
	granting.Wait()
	check(errors.Join(errs...))
	b.sleep(longTTL * time.Second / 3)
	before := closed.Load()
	check(must(c.Leader(b.ctx)).Kill())
	b.sleep(2 * longTTL * time.Second)
	lost := max(int(closed.Load()), b.leases-len(must(cli.Leases(b.bounded())).Leases))
	b.row(who.Name, before, b.judge(lost == 0 || who.Name != "Outrigger", lost))
}

// keepLease keeps a new lease alive, and counts the closing of its channel.
func keepLease(ctx context.Context, cli *clientv3.Client, closed *atomic.Int64) error {
	lease, err := cli.Grant(ctx, longTTL)
	if err != nil {
		return fmt.Errorf("grant a lease: %w", err)
	}
	renewals, err := cli.KeepAlive(ctx, lease.ID)
	go func() {
		for range renewals {
		}
		closed.Add(1)
	}()
	return err
}
