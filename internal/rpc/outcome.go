package rpc

import (
	"errors"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Outcome is what is known of whether a write took effect.
type Outcome uint8

const (
	// Unknown writes may have been applied, or may yet be, at any later time.
	Unknown Outcome = iota
	// NotApplied writes have had no effect and never will.
	NotApplied
	// Applied writes took effect.
	Applied
)

func (o Outcome) String() string { return [...]string{"outcome unknown", "not applied", "applied"}[o] }

// OutcomeOf reads a write's outcome from its error. See retry.OutcomeOf.
func OutcomeOf(err error) Outcome {
	if err == nil {
		return Applied
	}
	outcome := NotApplied
	for _, cause := range causes(err) {
		switch o := outcomeOfCause(cause); o {
		case Unknown:
			return Unknown
		case Applied:
			outcome = Applied
		case NotApplied:
		}
	}
	return outcome
}

// causes returns the innermost errors of a wrapped or joined error.
func causes(err error) (found []error) {
	if joined, ok := err.(interface{ Unwrap() []error }); ok && len(joined.Unwrap()) > 0 {
		for _, part := range joined.Unwrap() {
			found = append(found, causes(part)...)
		}
		return found
	}
	if inner := errors.Unwrap(err); inner != nil {
		return causes(inner)
	}
	return []error{err}
}

func outcomeOfCause(err error) Outcome {
	for _, o := range []Outcome{Unknown, NotApplied, Applied} {
		if strings.HasPrefix(rpctypes.ErrorDesc(err), o.prefix()) {
			return o
		}
	}
	return RuleFor(err).Outcome
}

// prefix starts the message of an error whose own text does not tell the outcome.
// It is in the text so that it survives any number of gRPC hops.
func (o Outcome) prefix() string { return "outrigger: " + o.String() }

// Stamp makes OutcomeOf(err) give the outcome of the whole call. etcd's own errors are left as
// they are where that claims too little at worst, since callers compare those with ==.
func Stamp(err error, outcome Outcome) error {
	s := status.Convert(err)
	_, sentinel := errors.AsType[rpctypes.EtcdError](rpctypes.Error(err))
	switch {
	case strings.HasPrefix(s.Message(), outcome.prefix()):
		return err
	case OutcomeOf(err) == outcome && (outcome != Unknown || sentinel):
		return err
	case outcome == Unknown && Answered(err) && RuleFor(err).Message == "":
		return err // a refusal in words that no rule knows
	case outcome == NotApplied && RuleFor(err).ofRead:
		return err
	}
	code := s.Code()
	if outcome == Unknown && RuleFor(err).Outcome == NotApplied {
		code = codes.Unavailable // the refusal's own code would belie the earlier attempt
	}
	return status.Errorf(code, "%s: %s", outcome.prefix(), strings.TrimPrefix(s.Message(), "outrigger: "))
}

// ReplyUnavailable is the error of a write that is known to have been applied.
func ReplyUnavailable(cause error) error {
	return status.Errorf(codes.Unknown, "%s, reply unavailable: %s", Applied.prefix(), status.Convert(cause).Message())
}
