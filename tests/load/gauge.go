package load

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/outrigger/outrigger/etcdtest"
)

const (
	sampleInterval = 10 * time.Millisecond
	// sampleLimit bounds the reads piled on a silent member. Giving up loses
	// nothing, as fresher reads are waiting behind.
	sampleLimit = time.Second
)

// A Gauge measures the cluster's own gaps in service, which no client can beat.
// Every 10 ms it starts a linearizable read on each member, bypassing the
// client relays. Those reads show in the members' metrics.
type Gauge struct {
	conns   []*grpc.ClientConn
	stop    context.CancelFunc
	workers sync.WaitGroup

	mu     sync.Mutex // guards served
	served []span     // the reads that succeeded, in order of end
}

type span struct{ start, end time.Time }

// StartGauge starts sampling the current members of a cluster without TLS or auth, until Close.
func StartGauge(c *etcdtest.Cluster) (*Gauge, error) {
	ctx, stop := context.WithCancel(context.Background())
	g := &Gauge{stop: stop}
	for _, m := range c.Members() {
		// Not clientv3, whose retries and backoff would be measured too.
		conn, err := grpc.NewClient("passthrough:///"+strings.TrimPrefix(m.DirectEndpoint(), "http://"),
			grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithConnectParams(grpc.ConnectParams{
				Backoff:           backoff.Config{BaseDelay: 2 * sampleInterval, Multiplier: 1, MaxDelay: 2 * sampleInterval},
				MinConnectTimeout: 20 * time.Second,
			}))
		if err != nil {
			g.Close()
			return nil, fmt.Errorf("start gauge: %w", err)
		}
		g.conns = append(g.conns, conn)
	}
	g.workers.Go(func() {
		pace(ctx, sampleInterval, func() {
			for _, conn := range g.conns {
				g.workers.Go(func() { g.sample(ctx, conn) })
			}
		})
	})
	return g, nil
}

func (g *Gauge) sample(ctx context.Context, conn *grpc.ClientConn) {
	ctx, cancel := context.WithTimeout(ctx, sampleLimit)
	defer cancel()
	start := time.Now()
	if _, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte("gauge"), CountOnly: true}); err == nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.served = append(g.served, span{start, time.Now()})
	}
}

// Gap returns the longest wait, from any moment in [from, to), until some
// member served a read started after that moment. The gauge must have run from then
// until now. A healthy cluster measures about 10 ms, the sampling interval.
func (g *Gauge) Gap(from, to time.Time) time.Duration {
	g.mu.Lock()
	defer g.mu.Unlock()
	return longestWait(g.served, from, to, time.Now())
}

func longestWait(served []span, from, to, now time.Time) (longest time.Duration) {
	waitingSince := from
	for _, read := range served {
		if waitingSince.Before(to) && !read.start.Before(waitingSince) {
			longest = max(longest, read.end.Sub(waitingSince))
			waitingSince = read.start
		}
	}
	if waitingSince.Before(to) {
		longest = max(longest, now.Sub(waitingSince))
	}
	return longest
}

// Close ends the sampling.
func (g *Gauge) Close() {
	g.stop()
	g.workers.Wait()
	for _, conn := range g.conns {
		conn.Close()
	}
}
