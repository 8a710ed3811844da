package pool

import (
	"strconv"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/timing"
)

// maxLogLines is how many lines wait for a logger that blocks. Further ones are dropped.
const maxLogLines = 1024

// Log writes in order on a goroutine of its own, since the logger is the user's code.
func (p *Pool) Log(level zapcore.Level, message string, fields ...zap.Field) {
	p.logLines.Add(func() {
		if !p.logClosed.Load() {
			p.cfg.Logger.Log(level, message, fields...)
		}
	})
}

// closeLog drops the lines that a logger which blocks has not taken in time.
func (p *Pool) closeLog() {
	flushed := make(chan struct{})
	p.logLines.Add(func() { close(flushed) })
	select {
	case <-flushed:
	case <-time.After(timing.LogFlush):
	}
	p.logClosed.Store(true)
}

// Debug is [Pool.Log] for lines that are seldom wanted, and must not crowd out those that are.
func (p *Pool) Debug(message string, fields ...zap.Field) {
	if p.cfg.Logger.Core().Enabled(zap.DebugLevel) {
		p.Log(zap.DebugLevel, message, fields...)
	}
}

// stateLog writes one line per change of state. Suspicion comes and goes too often to
// count as one, and a client that starts normally logs nothing.
type stateLog struct {
	write func(zapcore.Level, string, ...zap.Field)

	out             map[string]health.State
	lost            bool
	leader, cluster uint64
}

func (l *stateLog) record(s health.Snapshot) {
	out := map[string]health.State{}
	for _, m := range s.Members {
		was, wasOut := l.out[m.Endpoint]
		switch {
		case m.State.Out():
			out[m.Endpoint] = m.State
			if m.State != was {
				l.write(zap.WarnLevel, "etcd member is out", zap.String("endpoint", m.Endpoint), hexField("member", m.ID),
					zap.Stringer("state", m.State), zap.String("reason", m.Reason))
			}
		case wasOut && m.State == health.Healthy:
			l.write(zap.InfoLevel, "etcd member is back", zap.String("endpoint", m.Endpoint), hexField("member", m.ID))
		case wasOut:
			out[m.Endpoint] = was
		}
	}
	l.out = out

	switch {
	case s.Quorum == health.Lost && !l.lost:
		l.lost = true
		l.write(zap.WarnLevel, "no etcd member proves quorum", zap.Stringer("cluster", s))
	case s.Quorum == health.Proven && l.lost:
		l.lost = false
		l.write(zap.InfoLevel, "etcd quorum is back")
	}
	if changed(&l.cluster, s.ClusterID) {
		l.write(zap.WarnLevel, "most endpoints now answer for another etcd cluster; following them", hexField("cluster", s.ClusterID))
	}
	if changed(&l.leader, s.Leader) {
		l.write(zap.InfoLevel, "etcd has a new leader", hexField("member", s.Leader), zap.Uint64("term", s.Term))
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
