package rpc

import (
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Action is what to do about an error. For a write, any but [Return] also takes
// the outcome [NotApplied].
type Action uint8

const (
	// Return gives the error to the caller.
	Return Action = iota
	// Retry waits and tries again. The member is not at fault.
	Retry
	// FailOver puts the member in doubt and tries another.
	FailOver
	// LogIn gets a new auth token and tries again.
	LogIn
)

func (a Action) String() string { return [...]string{"return", "retry", "fail over", "log in"}[a] }

// Rule is the verdict on one error of one attempt. Errors are told apart by their
// text: the codes differ between etcd versions, and say nothing of the outcome.
type Rule struct {
	// Message is the text of the gRPC status, or its beginning.
	Message string
	Outcome Outcome
	Action  Action
	// Reenter allows another attempt although the outcome is unknown.
	Reenter bool
	// onArrival marks refusals that precede the handler, and so hold for a [Composite] too.
	onArrival bool
	// ofRead marks refusals that only a Txn's read can make untrue. See [appliesElsewhere].
	ofRead bool
}

// Rules returns the verdict on each error that etcd is known to send. For any other,
// the outcome is [Unknown]; a read fails over on the codes Unavailable, DeadlineExceeded
// and Canceled, and returns on the rest.
func Rules() []Rule {
	var rules []Rule
	add := func(like Rule, errs ...error) {
		for _, err := range errs {
			like.Message = rpctypes.ErrorDesc(err)
			rules = append(rules, like)
		}
	}
	text := func(message string) error { return status.Error(codes.Unknown, message) }

	add(Rule{Outcome: NotApplied, Action: FailOver, onArrival: true},
		rpctypes.ErrGRPCNotSupportedForLearner, rpctypes.ErrGRPCNotCapable)
	add(Rule{Outcome: NotApplied, Action: FailOver},
		rpctypes.ErrGRPCNoLeader, rpctypes.ErrGRPCLeaderChanged, rpctypes.ErrGRPCTimeoutWaitAppliedIndex,
		text("raft proposal dropped"), text("not a primary lessor"))
	add(Rule{Outcome: NotApplied, Action: Retry}, rpctypes.ErrGRPCRequestTooManyRequests)
	add(Rule{Outcome: NotApplied, Action: LogIn},
		rpctypes.ErrGRPCInvalidAuthToken, rpctypes.ErrGRPCAuthOldRevision, rpctypes.ErrGRPCUserEmpty,
		text("auth: revision in header is old"))
	add(Rule{Outcome: Unknown, Action: FailOver},
		rpctypes.ErrGRPCTimeout, rpctypes.ErrGRPCTimeoutDueToLeaderFail, rpctypes.ErrGRPCTimeoutDueToConnectionLost,
		rpctypes.ErrGRPCStopped, rpctypes.ErrGRPCCanceled, text("etcdserver: request cancelled"), text("raft: stopped"),
		text("context deadline exceeded"), text("stream terminated by RST_STREAM"))
	// etcd can perform a write and then report that the database is full.
	add(Rule{Outcome: Unknown, Action: Return}, rpctypes.ErrGRPCNoSpace)
	add(Rule{Outcome: NotApplied, Action: Return, onArrival: true},
		rpctypes.ErrGRPCInvalidClientAPIVersion, text(sendLimitMessage))
	add(Rule{Outcome: NotApplied, Action: Return},
		rpctypes.ErrGRPCEmptyKey, rpctypes.ErrGRPCKeyNotFound, rpctypes.ErrGRPCValueProvided, rpctypes.ErrGRPCLeaseProvided,
		rpctypes.ErrGRPCTooManyOps, rpctypes.ErrGRPCDuplicateKey, rpctypes.ErrGRPCInvalidSortOption,
		rpctypes.ErrGRPCRequestTooLarge, rpctypes.ErrGRPCCorrupt,
		rpctypes.ErrGRPCLeaseNotFound, rpctypes.ErrGRPCLeaseExist, rpctypes.ErrGRPCLeaseTTLTooLarge,
		rpctypes.ErrGRPCMemberExist, rpctypes.ErrGRPCPeerURLExist, rpctypes.ErrGRPCMemberNotEnoughStarted,
		rpctypes.ErrGRPCMemberBadURLs, rpctypes.ErrGRPCMemberNotFound,
		rpctypes.ErrGRPCTooManyLearners, rpctypes.ErrGRPCUnhealthy, rpctypes.ErrGRPCNotLeader, rpctypes.ErrGRPCBadLeaderTransferee,
		rpctypes.ErrGRPCAuthFailed, rpctypes.ErrGRPCAuthNotEnabled, rpctypes.ErrGRPCInvalidAuthMgmt,
		rpctypes.ErrGRPCRootUserNotExist, rpctypes.ErrGRPCRootRoleNotExist, rpctypes.ErrGRPCUserAlreadyExist, rpctypes.ErrGRPCUserNotFound,
		rpctypes.ErrGRPCRoleAlreadyExist, rpctypes.ErrGRPCRoleNotFound, rpctypes.ErrGRPCRoleEmpty, rpctypes.ErrGRPCRoleNotGranted,
		rpctypes.ErrGRPCPermissionNotGiven, rpctypes.ErrGRPCPermissionNotGranted,
		rpctypes.ErrGRPCWrongDowngradeVersionFormat, rpctypes.ErrGRPCInvalidDowngradeTargetVersion,
		rpctypes.ErrGRPCClusterVersionUnavailable, rpctypes.ErrGRPCDowngradeInProcess, rpctypes.ErrGRPCNoInflightDowngrade)
	add(Rule{Outcome: Unknown, Action: Return, ofRead: true},
		rpctypes.ErrGRPCCompacted, rpctypes.ErrGRPCFutureRev, rpctypes.ErrGRPCPermissionDenied)
	add(Rule{Outcome: Unknown, Action: Return}, text(receiveLimitMessage))
	// The server retries a promotion, so these can follow a try that succeeded or still may.
	add(Rule{Outcome: Unknown, Action: Return}, rpctypes.ErrGRPCMemberNotLearner, rpctypes.ErrGRPCLearnerNotReady)
	return rules
}

// gRPC words its size limits the same for a request and for a reply.
const (
	sendLimitMessage    = "trying to send message larger than max"
	receiveLimitMessage = "grpc: received message larger than max"
)

var rules = Rules()

// RuleFor returns the verdict on the error of one attempt.
func RuleFor(err error) Rule {
	message := rpctypes.ErrorDesc(err)
	var best Rule
	for _, r := range rules {
		if strings.HasPrefix(message, r.Message) && len(r.Message) > len(best.Message) {
			best = r
		}
	}
	if best.Message != "" {
		return best
	}
	if Answered(err) {
		return Rule{Outcome: Unknown, Action: Return}
	}
	return Rule{Outcome: Unknown, Action: FailOver}
}

// Is reports whether err is etcd's error want, in its gRPC form or clientv3's.
func Is(err, want error) bool {
	return err != nil && rpctypes.ErrorDesc(err) == rpctypes.ErrorDesc(want)
}

func (r Rule) isMessageLimit() bool {
	return r.Message == sendLimitMessage || r.Message == receiveLimitMessage
}

// ExceedsLimits reports whether err refuses a message for its size or its number of operations.
func ExceedsLimits(err error) bool {
	return err != nil && (Is(err, rpctypes.ErrGRPCTooManyOps) || Is(err, rpctypes.ErrGRPCRequestTooLarge) || RuleFor(err).isMessageLimit())
}

// ExceedsReceiveLimit reports whether err refuses a message that has arrived, for its size.
func ExceedsReceiveLimit(err error) bool { return RuleFor(err).Message == receiveLimitMessage }

// Answered reports whether a call that ended with err got an answer from the member, be it an error.
func Answered(err error) bool {
	code := status.Code(err)
	return code != codes.Unavailable && code != codes.DeadlineExceeded && code != codes.Canceled
}

// RefusedOnArrival reports whether err is one that a member gives for what it is, whatever the request.
func RefusedOnArrival(err error) bool {
	return Is(err, rpctypes.ErrGRPCNoLeader) || Is(err, rpctypes.ErrGRPCNotSupportedForLearner)
}
