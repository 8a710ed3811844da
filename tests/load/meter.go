package load

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"
)

// A Meter counts what clients send over plaintext TCP. It counts on their side, since
// a member's counters die with it and include the reads of a [Gauge]. The zero value is ready to use.
type Meter struct {
	// attempts and sent are what a stats handler sees begin and leave. onWire includes probes.
	attempts, sent, onWire atomic.Int64
}

// DialOptions attaches the meter to a client.
func (m *Meter) DialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithStatsHandler(attemptCounter{m}),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
			if err != nil {
				return nil, err
			}
			return &requestCounter{Conn: conn, requests: &m.onWire, skip: prefaceSize}, nil
		}),
	}
}

// Attempts returns the number of tries of the application's calls, retries and hedges included.
func (m *Meter) Attempts() int64 { return m.attempts.Load() }

// Probes returns the number of requests that were sent unseen by a stats handler.
func (m *Meter) Probes() int64 { return m.onWire.Load() - m.sent.Load() }

// PeakProbeRate samples until ctx ends, and returns the probes per second of the busiest second.
func (m *Meter) PeakProbeRate(ctx context.Context) (peak float64) {
	const perSecond = 10
	var counts []int64
	var times []time.Time
	pace(ctx, time.Second/perSecond, func() {
		counts, times = append(counts, m.Probes()), append(times, time.Now())
		if last, first := len(counts)-1, len(counts)-1-perSecond; first >= 0 {
			// Late samples come in a bunch, which must not pass for a short, busy second.
			peak = max(peak, float64(counts[last]-counts[first])/max(times[last].Sub(times[first]).Seconds(), 1))
		}
	})
	return peak
}

type attemptCounter struct{ meter *Meter }

func (attemptCounter) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (attemptCounter) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (attemptCounter) HandleConn(context.Context, stats.ConnStats)                       {}

func (a attemptCounter) HandleRPC(_ context.Context, event stats.RPCStats) {
	switch event.(type) {
	case *stats.Begin:
		a.meter.attempts.Add(1)
	case *stats.OutHeader:
		a.meter.sent.Add(1)
	}
}

// HTTP/2's framing, from RFC 9113.
const prefaceSize, frameHeaderSize, headersFrame = 24, 9, 1

// A requestCounter counts HEADERS frames, of which a gRPC client writes one per request.
type requestCounter struct {
	net.Conn
	requests *atomic.Int64
	skip     int    // bytes until the next frame
	header   []byte // of that frame, so far
}

func (c *requestCounter) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	for rest := p[:n]; len(rest) > 0; {
		skipped := min(c.skip, len(rest))
		c.skip, rest = c.skip-skipped, rest[skipped:]
		taken := min(frameHeaderSize-len(c.header), len(rest))
		c.header, rest = append(c.header, rest[:taken]...), rest[taken:]
		if h := c.header; len(h) == frameHeaderSize {
			if h[3] == headersFrame {
				c.requests.Add(1)
			}
			c.skip, c.header = int(h[0])<<16|int(h[1])<<8|int(h[2]), h[:0]
		}
	}
	return n, err
}
