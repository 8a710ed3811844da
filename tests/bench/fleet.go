package main

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/wait"
)

const (
	watchingClients = 500
	// probeWindow spans two of the probes that even a sharing client sends for itself.
	probeWindow = 20 * time.Second
)

func measureFleet(ctx context.Context, opts options, p *page) error {
	p.printf("\n## %d clients, each with a watch\n\nProbes are the Range, Status and health calls that the members count in %v of quiet. "+
		"Then the follower with the most watches freezes, and the time runs until every watch has a write made just after. "+
		"With sharing, the targets are 100 probes/s and 1,000 ms.\n", watchingClients, probeWindow)
	p.table("Health", "Probes/s in all", "Watches on the frozen member", "Last event, ms")
	for _, shared := range []bool{false, true} {
		if err := measureWatchers(ctx, p, shared); err != nil {
			return err
		}
	}
	return measureStorms(ctx, opts, p)
}

// connectFleet returns clients that have each had an answer.
func connectFleet(ctx context.Context, size int, who contender, cfg clientv3.Config) (fleet []*clientv3.Client, err error) {
	ctx, cancel := context.WithTimeout(ctx, 2*patience)
	defer cancel()
	for range size {
		cli, err := who.connect(cfg)
		if err == nil {
			fleet = append(fleet, cli)
			_, err = cli.Get(ctx, "key")
		}
		if err != nil {
			closeFleet(fleet)
			return nil, err
		}
	}
	return fleet, nil
}

func closeFleet(fleet []*clientv3.Client) {
	for _, cli := range fleet {
		cli.Close()
	}
}

func measureWatchers(ctx context.Context, p *page, shared bool) error {
	c, err := etcdtest.Start(ctx, etcdtest.Config{})
	if err != nil {
		return err
	}
	defer c.Close()
	name, who := "each client's own", outrigger()
	if shared {
		name, who = "`WithSharedHealth`", outrigger(client.WithSharedHealth(new(health.Group)))
	}
	fleet, err := connectFleet(ctx, watchingClients, who, direct(c))
	if err != nil {
		return err
	}
	defer closeFleet(fleet)
	ctx, cancel := context.WithTimeout(ctx, probeWindow+2*patience)
	defer cancel()
	watches, carried := make([]clientv3.WatchChan, len(fleet)), map[uint64]int{}
	// All at once, as each open watch adds probes that would slow the opening of the next.
	var opening sync.WaitGroup
	for i, cli := range fleet {
		opening.Go(func() { watches[i] = cli.Watch(ctx, "key", clientv3.WithCreatedNotify()) })
	}
	opening.Wait()
	for _, watch := range watches {
		created := <-watch
		if !created.Created {
			return errors.Join(errors.New("a watch was not created"), created.Err(), ctx.Err())
		}
		carried[created.Header.MemberId]++
	}
	rate, err := probeRate(ctx, c)
	if err != nil {
		return err
	}
	leader, err := c.Leader(ctx)
	if err != nil {
		return err
	}
	followers := slices.DeleteFunc(c.Members(), func(m *etcdtest.Member) bool { return m == leader })
	victim := slices.MaxFunc(followers, func(a, b *etcdtest.Member) int { return carried[a.ID()] - carried[b.ID()] })
	if carried[victim.ID()] == 0 {
		return errors.New("no follower carries a watch, so a freeze would prove nothing")
	}
	lag, err := lagAfterFreeze(ctx, c, leader, victim, watches)
	if err != nil {
		return err
	}
	p.row(name, p.judge(!shared || rate <= 100, "%.0f", rate), carried[victim.ID()], p.judge(!shared || lag <= time.Second, "%d", lag.Milliseconds()))
	return nil
}

func probeRate(ctx context.Context, c *etcdtest.Cluster) (float64, error) {
	var probes [2]float64
	var times [2]time.Time
	for i, pause := range []time.Duration{recovery, probeWindow} {
		if err := wait.For(ctx, pause); err != nil {
			return 0, err
		}
		times[i] = time.Now()
		for _, m := range c.Members() {
			for _, method := range []string{"Range", "Status", "Check"} {
				n, err := m.Metric(ctx, "grpc_server_started_total", "grpc_method="+method)
				if err != nil {
					return 0, err
				}
				probes[i] += n
			}
		}
	}
	return (probes[1] - probes[0]) / times[1].Sub(times[0]).Seconds(), nil
}

func lagAfterFreeze(ctx context.Context, c *etcdtest.Cluster, leader, victim *etcdtest.Member, watches []clientv3.WatchChan) (time.Duration, error) {
	writer, err := connectFleet(ctx, 1, stockOn(leader), direct(c))
	if err != nil {
		return 0, err
	}
	defer closeFleet(writer)
	start := time.Now()
	if err := victim.Freeze(); err != nil {
		return 0, err
	}
	if _, err := writer[0].Put(ctx, "key", "value"); err != nil {
		return 0, err
	}
	for _, watch := range watches {
		if reply := <-watch; len(reply.Events) != 1 {
			return 0, errors.Join(errors.New("a watch did not get its event"), reply.Err(), ctx.Err())
		}
	}
	lag := time.Since(start)
	return lag, victim.Thaw()
}
