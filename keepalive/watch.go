package keepalive

import (
	"math/rand/v2"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/retry"
)

const (
	// refreshInterval is how often the cursors of quiet watches are brought up to date.
	refreshInterval = 5 * time.Second
	// progressRetry is how long a caller's progress request waits before it is repeated.
	progressRetry = 250 * time.Millisecond
	// A stream returns to its own member at a random time within these bounds after
	// that has recovered, so that clients do not all move at once.
	minReturn, maxReturn = 10 * time.Second, 40 * time.Second
)

// watchProtocol gives the ledger its clock, and makes the calls that it cannot.
type watchProtocol struct {
	*ledger
	journey *journey

	refreshAt, retryAt, returnAt time.Time
	streamTest

	// The rest belongs to the goroutine that reads the leg.
	historyChecked bool
	loginFailure   error
	refusals       int
}

func (p *watchProtocol) box() *mailbox[pb.WatchRequest, pb.WatchResponse] { return &p.mailbox }

// full never holds back the cancel of a known watch, which frees more than it takes.
func (p *watchProtocol) full(req *pb.WatchRequest) bool {
	cancel := req.GetCancelRequest()
	return len(p.awaiting) >= maxPending+len(p.watches) && req.GetProgressRequest() == nil && (cancel == nil || p.watches[cancel.GetWatchId()] == nil)
}

// finished is never true: etcd goes on sending events after the caller's last request.
func (*watchProtocol) finished() bool { return false }

func (p *watchProtocol) begin(l *leg) {
	traits := traitsOf(l.member.Version)
	traits.proxy = l.member.Proxy
	p.restart(traits)
	p.refreshAt, p.returnAt = time.Now().Add(refreshInterval), time.Time{}
	p.historyChecked, p.loginFailure = false, nil
	p.streamTest = streamTest{quietSince: time.Now(), failures: p.failures}
}

func (p *watchProtocol) wantsCheck() bool { return p.progress.owed > 0 && p.retryAt.IsZero() }

func (p *watchProtocol) check(now time.Time, l *leg, v *balancer.View) (wake time.Time, move string) {
	if !now.Before(p.refreshAt) {
		p.refreshCursors()
		p.refreshAt = now.Add(refreshInterval)
	}
	if due(now, &p.retryAt, p.progress.owed > 0, progressRetry) {
		p.retryProgress()
	}
	testAt, move := p.testStream(now, l, v)
	if move != "" {
		return now, move
	}
	home := p.journey.pool.Choose(l.home())
	if due(now, &p.returnAt, v.Quorum == health.Proven && home != nil && home != l.conn, minReturn+rand.N(maxReturn-minReturn)) {
		return now, "spreading streams over the members"
	}
	return earliest(p.refreshAt, p.retryAt, p.returnAt, testAt), ""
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

func (p *watchProtocol) vet(l *leg, resp *pb.WatchResponse, locked func(func())) error {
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
		err = p.vetRefusal(l, resp)
	} else {
		err = p.vetHistory(l, resp, locked)
	}
	if err == nil && lastAwaited {
		// Creates that waited together share one verdict on the login. Later ones get their own.
		p.refusals, p.loginFailure = 0, nil
	}
	return err
}

// vetRefusal renews an expired token. A stream's token is fixed when it opens, so that
// takes a new leg. If the login fails, the watches that run are left running.
func (p *watchProtocol) vetRefusal(l *leg, resp *pb.WatchResponse) error {
	_, message, _ := strings.Cut(resp.GetCancelReason(), "desc = ")
	cause := status.Error(codes.Unauthenticated, message)
	if message == "" || retry.RuleFor(cause).Action != retry.LogIn {
		return nil
	}
	if p.loginFailure == nil {
		p.refusals++
		err := p.journey.caller.LogIn(l.ctx, l.token, cause, p.refusals)
		if err == nil || retry.RuleFor(err).Action == retry.FailOver {
			return moveOn{}
		}
		p.loginFailure = err
	}
	if rpctypes.ErrorDesc(p.loginFailure) != message {
		resp.CancelReason = rpctypes.ErrorDesc(p.loginFailure)
	}
	return nil
}
