package main

import (
	"cmp"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/harm"
)

const (
	// maxRatio bounds Outrigger's bytes and time against clientv3's.
	maxRatio = 1.1
	// reruns is how often an outlier is measured again. The median then counts.
	reruns = 4
	// jobTime is about how long a set-up's work takes, by its narrowest limit.
	jobTime = 1.0
)

// drawSetup draws a healthy set-up, and cuts its work down to what it can do in about jobTime.
func drawSetup(seed uint64) harm.Setup {
	random := rand.New(rand.NewPCG(seed, 0))
	oneIn := func(n int) bool { return random.IntN(n) == 0 }
	spread := func(low, high float64) float64 { return low * math.Pow(high/low, random.Float64()) }
	s := harm.Setup{Members: 1 + 2*random.IntN(3), TLS: oneIn(2), Auth: oneIn(3), Deadline: time.Minute}
	if oneIn(4) {
		s.MaxStreams = []int{8, 100}[random.IntN(2)]
	}
	if !oneIn(4) {
		s.RoundTrip = time.Duration(spread(1, 400)) * time.Millisecond
	}
	bytes := 20e6 // a second, on two cores
	if !oneIn(3) {
		s.Bandwidth, s.Queue = int(spread(1e6, 1e9)), int(spread(16e3, 8e6))
		bytes = min(bytes, float64(s.Bandwidth/8*s.Members))
	}
	bytes *= jobTime
	s.Bursts = 1
	if oneIn(3) {
		s.Bursts, s.Gap = 3, time.Duration(spread(20, 300))*time.Millisecond
	}
	if oneIn(4) {
		s.At, s.Pause = time.Duration(spread(20, 800))*time.Millisecond, time.Duration(spread(50, 1500))*time.Millisecond
	}

	const overhead, callsPerSecond = 150, 6000
	trips := max(jobTime/(s.RoundTrip.Seconds()+0.001)/float64(s.Bursts), 1)
	most := min(1e4, bytes/overhead/float64(s.Bursts))
	if s.MaxStreams > 0 {
		most = min(most, 2*trips*float64(s.MaxStreams*s.Members))
	}
	callers := int(spread(1, most+1))
	s.ValueSize = int(spread(10, max(min(1e6, bytes/float64(callers*s.Bursts)), 11)))
	calls := min(bytes/float64(s.ValueSize+overhead), callsPerSecond*jobTime) / float64(s.Bursts)
	if s.MaxStreams > 0 {
		calls = min(calls, trips*float64(s.MaxStreams*s.Members))
	}
	s.Calls = int(max(min(calls/float64(callers), trips), 1))
	s.Writers = []int{0, callers / 2, callers}[random.IntN(3)]
	s.Readers = callers - s.Writers
	if oneIn(3) {
		s.Listers, s.Readers, s.ListKeys = s.Readers/4+1, s.Readers/4, 3
	}
	s.Backlog = oneIn(4)
	return s
}

func describe(s harm.Setup) string {
	parts := []string{fmt.Sprint(s.Members, " members"), fmt.Sprint(s.RoundTrip, " away")}
	add := func(wanted bool, format string, args ...any) {
		if wanted {
			parts = append(parts, fmt.Sprintf(format, args...))
		}
	}
	add(s.Bandwidth > 0, "%.1f Mbit/s", float64(s.Bandwidth)/1e6)
	add(s.TLS, "TLS")
	add(s.Auth, "auth")
	add(s.MaxStreams > 0, "%d streams", s.MaxStreams)
	add(true, "%d readers, %d listers, %d writers × %d calls of %d B", s.Readers, s.Listers, s.Writers, s.Calls, s.ValueSize)
	add(s.Bursts > 1, "%d bursts", s.Bursts)
	add(s.Backlog, "a watch")
	add(s.Pause > 0, "paused %v", s.Pause)
	return strings.Join(parts, ", ")
}

// sweepResult is one set-up's. The ratios are to clientv3.
type sweepResult struct {
	seed        uint64
	setup       harm.Setup
	failed      int
	bytes, time float64
	// extraBytes is the difference, which tells a handshake from a repeated reply.
	extraBytes int64
	rerun      bool
}

func (r sweepResult) met() bool { return r.failed == 0 && r.bytes <= maxRatio && r.time <= maxRatio }

func measureSweep(b *bench) {
	byServers := map[harm.Servers][]uint64{}
	for seed := b.seed; seed < b.seed+b.setups; seed++ {
		servers := drawSetup(seed).Servers
		byServers[servers] = append(byServers[servers], seed)
	}
	var results []sweepResult
	for servers, seeds := range byServers {
		b.step(fmt.Sprintf("%+v", servers), func() {
			c := must(servers.Start(b.ctx))
			defer c.Close()
			for _, seed := range seeds {
				b.step(fmt.Sprint("seed ", seed), func() { results = append(results, measureSetup(b, c, seed)) })
			}
		})
	}
	slices.SortFunc(results, func(a, b sweepResult) int { return cmp.Compare(a.seed, b.seed) })
	writeSweep(&b.page, results)
}

func measureSetup(b *bench, c *etcdtest.Cluster, seed uint64) sweepResult {
	r := sweepResult{seed: seed, setup: drawSetup(seed)}
	var bytes, times []float64
	for len(times) == 0 || r.rerun && len(times) <= reruns {
		stock, ours, err := harm.Compare(b.ctx, c, r.setup)
		check(err)
		bytes = append(bytes, float64(ours.BytesSent)/float64(stock.BytesSent))
		times = append(times, (ours.Took-2*r.setup.RoundTrip).Seconds()/stock.Took.Seconds())
		r.failed, r.extraBytes = r.failed+max(ours.Failed-stock.Failed, 0), ours.BytesSent-stock.BytesSent
		r.bytes, r.time = median(bytes), median(times)
		if !r.met() {
			r.rerun = true
			log.Printf("seed %d: %s\n\tclientv3  %+v\n\tOutrigger %+v", seed, describe(r.setup), stock, ours)
		}
	}
	return r
}

func writeSweep(p *page, results []sweepResult) {
	var bytes, times []float64
	var failed, rerun int
	var missed []sweepResult
	for _, r := range results {
		bytes, times, failed = append(bytes, r.bytes), append(times, r.time), failed+r.failed
		if r.rerun {
			rerun++
		}
		if !r.met() {
			missed = append(missed, r)
		}
	}
	p.table("Set-ups", "Measured again", "Missed", "Calls that only Outrigger failed", "Bytes, median", "Bytes, worst", "Time, median", "Time, worst")
	p.row(len(results), rerun, len(missed), failed, median(bytes), slices.Max(bytes), median(times), slices.Max(times))
	if len(missed) == 0 {
		return
	}
	p.table("Set-up that missed", "Seed", "Failed", "Bytes", "Extra bytes", "Time")
	for _, r := range missed {
		p.row(describe(r.setup), r.seed, p.judge(r.failed == 0, r.failed), p.judge(r.bytes <= maxRatio, r.bytes), r.extraBytes, p.judge(r.time <= maxRatio, r.time))
	}
}
