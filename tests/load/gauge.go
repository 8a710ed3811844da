package load

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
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

	mu     sync.Mutex // guards the fields below
	served []span     // the reads that succeeded, in order of end
	window span       // when the gauge ran; the end is zero until Close
}

type span struct{ start, end time.Time }

// StartGauge starts sampling the cluster's current members, until Close.
func StartGauge(c *etcdtest.Cluster) (*Gauge, error) {
	ctx, stop := context.WithCancel(context.Background())
	g := &Gauge{stop: stop, window: span{start: time.Now()}}
	for _, m := range c.Members() {
		conn, err := dial(m.DirectEndpoint(), c.ClientTLS())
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

// dial avoids clientv3, whose retries and backoff would be measured too.
func dial(endpoint string, cfg *tls.Config) (*grpc.ClientConn, error) {
	u, err := url.Parse(endpoint)
	if err != nil {
		return nil, err
	}
	creds := insecure.NewCredentials()
	if cfg != nil {
		creds = credentials.NewTLS(cfg)
	}
	return grpc.NewClient("passthrough:///"+u.Host, grpc.WithTransportCredentials(creds), grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 2 * sampleInterval, Multiplier: 1, MaxDelay: 2 * sampleInterval},
		MinConnectTimeout: 20 * time.Second,
	}))
}

func (g *Gauge) sample(ctx context.Context, conn *grpc.ClientConn) {
	ctx, cancel := context.WithTimeout(ctx, sampleLimit)
	defer cancel()
	start := time.Now()
	_, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte("gauge"), CountOnly: true})
	// etcd checks credentials after quorum, so a refusal proves as much as an answer.
	if err = rpctypes.Error(err); err == nil || errors.Is(err, rpctypes.ErrUserEmpty) || errors.Is(err, rpctypes.ErrPermissionDenied) {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.served = append(g.served, span{start, time.Now()})
	}
}

// Gap returns the longest wait, from any moment in [from, to), until some
// member served a read started after that moment. A zero time leaves that end
// open. A healthy cluster measures about 10 ms, the sampling interval.
func (g *Gauge) Gap(from, to time.Time) time.Duration {
	g.mu.Lock()
	served, window := slices.Clip(g.served), g.window
	g.mu.Unlock()
	if window.end.IsZero() {
		window.end = time.Now()
	}
	if from.Before(window.start) {
		from = window.start
	}
	if to.IsZero() || to.After(window.end) {
		to = window.end
	}
	return longestWait(served, from, to, window.end)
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

// Close ends the sampling. Gap keeps working.
func (g *Gauge) Close() {
	g.mu.Lock()
	if g.window.end.IsZero() {
		g.window.end = time.Now()
	}
	g.mu.Unlock()
	g.stop()
	g.workers.Wait()
	for _, conn := range g.conns {
		conn.Close()
	}
}
