package rpc

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func TestOutcomeOf(t *testing.T) {
	reset := status.Error(codes.Unavailable, "connection reset")
	for want, errs := range map[Outcome][]error{
		Applied: {nil},
		NotApplied: {
			rpctypes.ErrGRPCNoLeader, rpctypes.ErrNoLeader, rpctypes.ErrTooManyRequests, rpctypes.ErrLeaseNotFound,
			fmt.Errorf("saving: %w", rpctypes.ErrGRPCEmptyKey), errors.Join(rpctypes.ErrNoLeader, rpctypes.ErrEmptyKey),
			Stamp(reset, NotApplied), rpctypes.Error(Stamp(reset, NotApplied)),
		},
		Unknown: {
			context.Canceled, context.DeadlineExceeded, reset, errors.New("anything"), rpctypes.ErrNoSpace, rpctypes.ErrTimeout,
			rpctypes.ErrPermissionDenied, rpctypes.ErrCompacted, rpctypes.ErrFutureRev, rpctypes.ErrMemberLearnerNotReady,
			errors.Join(rpctypes.ErrNoLeader, rpctypes.ErrTimeout), fmt.Errorf("%w, then %w", reset, rpctypes.ErrNoLeader),
			Stamp(rpctypes.ErrGRPCNoLeader, Unknown), rpctypes.Error(Stamp(rpctypes.ErrGRPCNoLeader, Unknown)),
		},
	} {
		for _, err := range errs {
			if got := OutcomeOf(err); got != want {
				t.Errorf("OutcomeOf(%v) = %v, want %v", err, got, want)
			}
		}
	}
}

func TestStampKeepsSentinelsThatTellTheOutcome(t *testing.T) {
	for err, outcome := range map[error]Outcome{rpctypes.ErrGRPCTimeout: Unknown, rpctypes.ErrGRPCLeaseNotFound: NotApplied} {
		if got := rpctypes.Error(Stamp(err, outcome)); got != rpctypes.Error(err) {
			t.Errorf("%v became %v", err, got)
		}
	}
}
