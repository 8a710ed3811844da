package balancer

import (
	"strconv"
	"sync"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/outrigger/outrigger/health"
)

// journal logs one line per change of state. Suspicion comes and goes too often to
// count as one, and a client that starts normally logs nothing.
type journal struct {
	log *zap.Logger
	// spawn starts a goroutine that closing waits for.
	spawn func(func())

	// mu guards lines, which are yet to be written, the first of them right now.
	mu    sync.Mutex
	lines []func()

	out             map[string]health.State
	lost            bool
	leader, cluster uint64
}

// maxLines is how many lines wait for a logger that blocks. Further ones are dropped.
const maxLines = 1024

// write logs in order on a goroutine of its own, since the logger is the user's code.
func (j *journal) write(level zapcore.Level, message string, fields ...zap.Field) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if len(j.lines) == maxLines {
		return
	}
	if j.lines = append(j.lines, func() { j.log.Log(level, message, fields...) }); len(j.lines) == 1 {
		j.spawn(j.drain)
	}
}

func (j *journal) drain() {
	j.mu.Lock()
	defer j.mu.Unlock()
	for ; len(j.lines) > 0; j.lines = j.lines[1:] {
		line := j.lines[0]
		j.mu.Unlock()
		line()
		j.mu.Lock()
	}
}

func (j *journal) record(s health.Snapshot) {
	out := map[string]health.State{}
	for _, m := range s.Members {
		was, wasOut := j.out[m.Endpoint]
		switch {
		case m.State.Out():
			out[m.Endpoint] = m.State
			if m.State != was {
				j.write(zap.WarnLevel, "etcd member is out", zap.String("endpoint", m.Endpoint), hexField("member", m.ID),
					zap.Stringer("state", m.State), zap.String("reason", m.Reason))
			}
		case wasOut && m.State == health.Healthy:
			j.write(zap.InfoLevel, "etcd member is back", zap.String("endpoint", m.Endpoint), hexField("member", m.ID))
		case wasOut:
			out[m.Endpoint] = was
		}
	}
	j.out = out

	switch {
	case s.Quorum == health.Lost && !j.lost:
		j.lost = true
		j.write(zap.WarnLevel, "no etcd member proves quorum", zap.Stringer("cluster", s))
	case s.Quorum == health.Proven && j.lost:
		j.lost = false
		j.write(zap.InfoLevel, "etcd quorum is back")
	}
	if changed(&j.cluster, s.ClusterID) {
		j.write(zap.WarnLevel, "most endpoints now answer for another etcd cluster; following them", hexField("cluster", s.ClusterID))
	}
	if changed(&j.leader, s.Leader) {
		j.write(zap.InfoLevel, "etcd has a new leader", hexField("member", s.Leader), zap.Uint64("term", s.Term))
	}
}

// changed records a known ID, and reports whether it replaces another.
func changed(last *uint64, id uint64) bool {
	if id == 0 {
		return false
	}
	was := *last
	*last = id
	return was != 0 && was != id
}

func hexField(key string, id uint64) zap.Field { return zap.String(key, strconv.FormatUint(id, 16)) }
