package keepalive

import (
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

// watchProtocol gives the watchSet its clock, and makes the calls that it cannot.
type watchProtocol struct {
	*watchSet
	stream *stream

	refreshAt, retryAt, returnAt time.Time
	streamTest
	rhythm rhythm
	// attempt is the present one, and active when it began or last had events.
	attempt *attempt
	active  time.Time

	// The rest belongs to the goroutine that reads the attempt.
	historyChecked bool
	loginFailure   error
	refusals       channel.Refusals
}

func (p *watchProtocol) box() *outbox[pb.WatchRequest, pb.WatchResponse] { return &p.outbox }

// full never holds back the cancel of a known watch, which frees more than it takes.
func (p *watchProtocol) full(req *pb.WatchRequest) bool {
	cancel := req.GetCancelRequest()
	return len(p.awaiting) >= maxPending+len(p.watches) && req.GetProgressRequest() == nil && (cancel == nil || p.watches[cancel.GetWatchId()] == nil)
}

// finished is never true: etcd goes on sending events after the caller's last request.
func (*watchProtocol) finished() bool { return false }

func (p *watchProtocol) begin(a *attempt) {
	traits := traitsOf(a.member.Version)
	traits.proxy = a.member.Proxy
	p.restart(traits)
	p.refreshAt, p.returnAt = time.Now().Add(timing.CursorRefresh), time.Time{}
	p.historyChecked, p.loginFailure = false, nil
	p.attempt, p.active = a, time.Now()
	p.rhythm.begin()
	p.streamTest = streamTest{quietSince: time.Now(), failures: p.failures}
}

func (p *watchProtocol) wantsCheck() bool {
	return p.progress.owed > 0 && p.retryAt.IsZero() || !p.rhythm.timed && p.rhythm.busy()
}

func (p *watchProtocol) check(now time.Time, a *attempt, v *pool.View) (wake time.Time, move string) {
	if !now.Before(p.refreshAt) {
		p.refreshCursors()
		p.refreshAt = now.Add(timing.CursorRefresh)
		if now.Sub(p.active) >= timing.CursorRefresh {
			p.refreshAt = now.Add(timing.QuietCursorRefresh)
		}
	}
	rhythmAt, behind := p.rhythm.check(now, p.stream, a, len(p.watches))
	if behind {
		a.avoid = true
		return now, "it fell silent, and its member answers later than another"
	}
	if due(now, &p.retryAt, p.progress.owed > 0, timing.ProgressRetry) {
		p.retryProgress()
	}
	testAt, move := p.testStream(now, a, v)
	if move != "" {
		return now, move
	}
	steady := p.stream.Pool.Choose(a.steadyRoute())
	if due(now, &p.returnAt, v.Quorum == health.Proven && steady != nil && steady != a.conn, backoff.Jitter(timing.StreamReturn, 0.6)) {
		return now, "spreading streams over the members"
	}
	return earliest(p.refreshAt, p.retryAt, p.returnAt, testAt, rhythmAt), ""
}

// due runs a timer for as long as condition holds, and reports each time that it fires.
func due(now time.Time, at *time.Time, condition bool, after time.Duration) bool {
	fired := condition && !at.IsZero() && !now.Before(*at)
	if !condition {
		*at = time.Time{}
	} else if fired || at.IsZero() {
		*at = now.Add(after)
	}
	return fired
}

func earliest(first time.Time, others ...time.Time) time.Time {
	for _, t := range others {
		if !t.IsZero() && t.Before(first) {
			first = t
		}
	}
	return first
}

func (p *watchProtocol) verify(a *attempt, resp *pb.WatchResponse, locked func(func())) error {
	if !resp.GetCreated() {
		return nil
	}
	var lastAwaited, unwanted bool
	locked(func() {
		lastAwaited, unwanted = len(p.awaiting) == 1, len(p.awaiting) > 0 && p.awaiting[0].create.over
	})
	if unwanted {
		return nil
	}
	var err error
	if resp.GetCanceled() {
		err = p.verifyRefusal(a, resp)
	} else {
		err = p.verifyHistory(a, resp, locked)
	}
	if err == nil && lastAwaited {
		// Creates that waited together share one verdict on the login. Later ones get their own.
		p.refusals, p.loginFailure = channel.Refusals{}, nil
	}
	return err
}

// verifyRefusal renews an expired token. A stream's token is fixed when it opens, so that
// takes a new attempt. If the login fails, the watches that run are left running.
func (p *watchProtocol) verifyRefusal(a *attempt, resp *pb.WatchResponse) error {
	message := resp.GetCancelReason() // etcd gives a whole gRPC error, and its proxy only the text
	if _, text, found := strings.Cut(message, "desc = "); found {
		message = text
	}
	cause := status.Error(codes.Unauthenticated, message)
	if !rpc.RefusesToken(cause) {
		return nil
	}
	if p.loginFailure == nil {
		elsewhere, err := p.stream.LogIn(a.ctx, &p.refusals, a.token, cause)
		if err == nil || rpc.RuleFor(err).Action == rpc.FailOver {
			return failover{avoid: elsewhere}
		}
		p.loginFailure = err
	}
	if rpctypes.ErrorDesc(p.loginFailure) != message {
		resp.CancelReason = rpctypes.ErrorDesc(p.loginFailure)
	}
	return nil
}
