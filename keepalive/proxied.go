package keepalive

import (
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

// attemptsPerWait is how many attempts in a row may give no sign of life before the wait for one doubles.
const attemptsPerWait = 6

// streamTest checks a watch stream by the stream itself. A proxy can give each call
// another member, so probes through it say nothing of the one that has the stream.
type streamTest struct {
	quietSince time.Time
	// wait is set while a create is unanswered, and due is the cluster's revision when that began.
	wait *evidence.Wait
	due  int64
	// behind is whether the answer fell short of that.
	behind, askedAgain bool
	failures           int
}

// reply takes any message as a sign of life, unless it shows a member that has stopped applying.
func (p *watchProtocol) reply(resp *pb.WatchResponse) (progress bool, err error) {
	revision := resp.GetHeader().GetRevision()
	p.behind = p.wait != nil && revision > 0 && revision < p.due && len(resp.GetEvents()) == 0
	if !p.behind {
		p.streamTest = streamTest{quietSince: time.Now()}
	}
	queued := len(p.toCaller)
	err = p.watchSet.reply(resp)
	progress = len(p.toCaller) > queued && len(resp.GetEvents()) > 0
	if progress {
		p.active = p.quietSince
		p.attempt.conn.Delivered(p.active)
		p.rhythm.event(p.active, revision, p.attempt.link)
	}
	return progress, err
}

func (p *watchProtocol) testStream(now time.Time, a *attempt, v *pool.View) (wake time.Time, move string) {
	if m, _ := v.Member(a.conn); !m.Proxy || m.State != health.Healthy {
		p.wait = nil
		return time.Time{}, ""
	}
	if p.wait == nil {
		if at := p.quietSince.Add(timing.ProxiedQuiet); now.Before(at) && p.asked == 0 {
			return at, ""
		}
		if p.asked == 0 && !p.askForRefusal() {
			return now.Add(timing.ProxiedQuiet), ""
		}
		p.wait, p.due = new(a.link.Wait(now)), p.stream.Pool.Cluster.Revision()
		for _, m := range p.stream.Pool.Snapshot().Members {
			if m.Endpoint == a.conn.Name() { // a client that only watches has it from probes alone
				p.due = max(p.due, m.Revision)
			}
		}
	}
	limit := backoff.Delay(timing.FirstProxiedAnswer, timing.MaxProxiedAnswer, p.failures/attemptsPerWait) + a.conn.Patience(rpc.SmallRead) + a.conn.Allowance(now)
	if at := p.wait.Since().Add(limit); now.Before(at) {
		return at, ""
	}
	if p.behind && p.asked == 0 && !p.askedAgain { // it may have caught up meanwhile
		p.askedAgain = p.askForRefusal()
		p.wait = new(a.link.Wait(now))
		return now.Add(limit), ""
	}
	p.failures++
	return now, "the member behind the proxy does not keep up"
}

// askForRefusal creates a watch on an empty range, which etcd refuses at once with its
// revision. It may drop a progress request, and its own proxy answers without asking a member.
func (l *watchSet) askForRefusal() bool {
	if !l.ordered {
		return false
	}
	for _, w := range l.live {
		key := w.request.GetKey()
		if len(key) == 0 || string(key) == "\x00" { // as an end, that means no end
			key = []byte{1}
		}
		l.place(&watch{request: &pb.WatchCreateRequest{Key: key, RangeEnd: key}, announced: true, over: true})
		return true
	}
	return false
}
