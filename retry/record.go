package retry

import (
	"context"
	"sync"

	"github.com/outrigger/outrigger/health"
)

// Record is the detail of one call that cannot ride on its error.
type Record struct {
	// Method is the full gRPC method name.
	Method string
	// Outcome covers all attempts, even where the error is only a context's.
	Outcome Outcome
	// Attempts are in the order in which they ended.
	Attempts []Attempt
	// Cluster is how things stood when the call ended. It gives each endpoint's cause.
	Cluster health.Snapshot
}

// Attempt is one try on one member.
type Attempt struct {
	Endpoint string
	// Hedge is whether it ran beside an earlier attempt.
	Hedge bool
	Err   error
}

// Recorder keeps the [Record] of the latest unary call made with its context.
type Recorder struct {
	mu   sync.Mutex
	last Record
}

type recorderKey struct{}

// WithRecorder returns a context whose unary calls are recorded.
func WithRecorder(ctx context.Context) (context.Context, *Recorder) {
	r := &Recorder{}
	return context.WithValue(ctx, recorderKey{}, r), r
}

// Last returns the record of the call that ended last.
func (r *Recorder) Last() Record {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.last
}

// recording collects the attempts of one call.
type recording struct {
	recorder *Recorder
	// attempts is guarded by recorder.mu, since hedges end on other goroutines.
	attempts []Attempt
}

func recordingFor(ctx context.Context) *recording {
	if r, _ := ctx.Value(recorderKey{}).(*Recorder); r != nil {
		return &recording{recorder: r}
	}
	return nil
}

func (r *recording) Add(endpoint string, hedge bool, err error) {
	r.recorder.mu.Lock()
	defer r.recorder.mu.Unlock()
	r.attempts = append(r.attempts, Attempt{endpoint, hedge, err})
}

func (r *recording) finish(record Record) {
	r.recorder.mu.Lock()
	defer r.recorder.mu.Unlock()
	record.Attempts = r.attempts
	r.recorder.last = record
}
