package main

import (
	"context"
	"errors"
	"slices"
	"strings"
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
	const ttl = 15
	b.printf("\n## %d leases of %d s\n", b.leases, ttl)
	b.table("Client", "Lost before the leader is killed", "Lost in all")
	for _, who := range []load.Contender{load.Stock(), load.Outrigger()} {
		b.measure(who.Name, func() {
			c := b.cluster(etcdtest.Config{})
			lost := holdLeases(b, b.connect(who, relayed(c)), b.leases, ttl)
			b.sleep(ttl * time.Second / 3)
			before := lost()
			check(must(c.Leader(b.ctx)).Kill())
			b.sleep(2 * ttl * time.Second)
			all := lost()
			b.row(who.Name, before, b.judge(all == 0 || who.Name != "Outrigger", all))
		})
	}
}

func leasesLost(b *bench, hitLeader, onFollower bool, inject func(*etcdtest.Member) error) (during, after int) {
	c := b.cluster(etcdtest.Config{})
	leader, cfg := must(c.Leader(b.ctx)), relayed(c)
	cfg.Endpoints = slices.DeleteFunc(cfg.Endpoints, func(endpoint string) bool { return onFollower && endpoint == leader.Endpoint() })
	cli := b.ready(cfg)
	lost := holdLeases(b, cli, 1000, 5)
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

// holdLeases returns a function that counts those lost so far.
func holdLeases(b *bench, cli *clientv3.Client, count int, ttl int64) func() int {
	leases := must(load.HoldLeases(b.bounded(), cli, "leases/", count, ttl))
	b.cleanup(leases.Close)
	return func() int {
		check(leases.Audit(b.bounded(), cli))
		return leases.Lost(time.Time{}, time.Time{})
	}
}
