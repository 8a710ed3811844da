package partial

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
)

// PacketLoss makes the link to the leader lose a fifth of its packets. It returns a
// function that makes Puts, at 100 a second.
func PacketLoss(ctx context.Context, c *etcdtest.Cluster, dial Dial) (func(puts int) Result, error) {
	cli := dial(clientv3.Config{Endpoints: c.Endpoints()})
	leader, err := c.Leader(ctx)
	if err := errors.Join(err, warmUp(ctx, do(cli, clientv3.OpPut("k", "v")))); err != nil {
		return nil, err
	}
	leader.LosePackets(0.2)
	return func(puts int) Result {
		var onLeader atomic.Int64
		stats := load.Series(ctx, puts, 100, patience, func(ctx context.Context) error {
			resp, err := cli.Put(ctx, "k", "v")
			if err == nil && resp.Header.MemberId == leader.ID() {
				onLeader.Add(1)
			}
			return err
		})()
		return Result{stats, int(onLeader.Load())}
	}, nil
}

// FrozenBehindProxy freezes the member that carries a watch through a proxy that balances
// each call, and makes 150 reads with the given limit. If awaitEvent is set, late is the time
// that the watch takes to deliver a write made just after the freeze.
func FrozenBehindProxy(ctx context.Context, c *etcdtest.Cluster, dial Dial, limit time.Duration, awaitEvent bool) (reads load.Stats, late time.Duration, err error) {
	members := c.Members()
	proxy, err := c.StartCallProxy(members...)
	if err != nil {
		return reads, 0, err
	}
	cli := dial(clientv3.Config{Endpoints: []string{proxy.Endpoint}})
	watch := cli.Watch(ctx, "k", clientv3.WithCreatedNotify())
	created := <-watch
	if !created.Created {
		return reads, 0, errors.Join(errors.New("the watch was not created"), created.Err())
	}
	carrier := slices.IndexFunc(members, func(m *etcdtest.Member) bool { return m.ID() == created.Header.MemberId })
	leader := members[(carrier+1)%len(members)]
	writer := dial(clientv3.Config{Endpoints: []string{leader.DirectEndpoint()}})
	if err := errors.Join(c.MoveLeader(ctx, leader), members[carrier].Freeze()); err != nil {
		return reads, 0, err
	}
	start := time.Now()
	put, err := writer.Put(ctx, "k", "v")
	if err != nil {
		return reads, 0, err
	}
	series := load.Series(ctx, 150, 50, limit, do(cli, clientv3.OpGet("k")))
	if awaitEvent {
		reply := <-watch
		if len(reply.Events) != 1 || reply.Events[0].Kv.ModRevision != put.Header.Revision {
			err = errors.Join(fmt.Errorf("the watch gave %v for revision %d", reply.Events, put.Header.Revision), reply.Err(), ctx.Err())
		}
	}
	late = time.Since(start)
	return series(), late, err
}

// FrozenFirstDial makes one read on a new client, whose first dial a load balancer gives to a frozen member.
func FrozenFirstDial(ctx context.Context, c *etcdtest.Cluster, dial Dial, limit time.Duration) (read load.Call, err error) {
	frozen, errFollower := c.Follower(ctx)
	leader, errLeader := c.Leader(ctx)
	if err := errors.Join(errFollower, errLeader); err != nil {
		return read, err
	}
	if err := frozen.Freeze(); err != nil {
		return read, err
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return read, err
	}
	defer Forward(l, strings.TrimPrefix(frozen.Endpoint(), "http://"), strings.TrimPrefix(leader.Endpoint(), "http://"))()
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	read.Start = time.Now()
	_, read.Err = dial(clientv3.Config{Endpoints: []string{l.Addr().String()}}).Get(ctx, "k")
	read.Duration = time.Since(read.Start)
	if _, dials := frozen.Connections(); dials == 0 {
		return read, errors.New("no dial landed on the frozen member")
	}
	return read, nil
}

// Forward is a load balancer: until stop, it relays each connection that l accepts to the next of the targets.
func Forward(l net.Listener, targets ...string) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var relays sync.WaitGroup
	relays.Go(func() {
		for i := 0; ; i++ {
			in, err := l.Accept()
			if err != nil {
				return
			}
			context.AfterFunc(ctx, func() { _ = in.Close() })
			out, err := net.Dial("tcp", targets[i%len(targets)])
			if err != nil {
				_ = in.Close()
				continue
			}
			for from, to := range map[net.Conn]net.Conn{in: out, out: in} {
				relays.Go(func() {
					_, _ = io.Copy(to, from)
					_, _ = from.Close(), to.Close()
				})
			}
		}
	})
	return func() {
		_ = l.Close()
		cancel()
		relays.Wait()
	}
}
