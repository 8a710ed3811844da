package balancer

import (
	"strconv"

	"go.uber.org/zap"

	"github.com/outrigger/outrigger/health"
)

// journal logs one line per change of state. Suspicion comes and goes too often to
// count as one, and a client that starts normally logs nothing.
type journal struct {
	log *zap.Logger

	out             map[string]health.State
	lost            bool
	leader, cluster uint64
}

func (j *journal) record(s health.Snapshot) {
	out := map[string]health.State{}
	for _, m := range s.Members {
		was, wasOut := j.out[m.Endpoint]
		switch {
		case m.State.Out():
			out[m.Endpoint] = m.State
			if m.State != was {
				j.log.Warn("etcd member is out", zap.String("endpoint", m.Endpoint), hexField("member", m.ID),
					zap.Stringer("state", m.State), zap.String("reason", m.Reason))
			}
		case wasOut && m.State == health.Healthy:
			j.log.Info("etcd member is back", zap.String("endpoint", m.Endpoint), hexField("member", m.ID))
		case wasOut:
			out[m.Endpoint] = was
		}
	}
	j.out = out

	switch {
	case s.Quorum == health.Lost && !j.lost:
		j.lost = true
		j.log.Warn("no etcd member proves quorum", zap.Stringer("cluster", s))
	case s.Quorum == health.Proven && j.lost:
		j.lost = false
		j.log.Info("etcd quorum is back")
	}
	if changed(&j.cluster, s.ClusterID) {
		j.log.Warn("most endpoints now answer for another etcd cluster; following them", hexField("cluster", s.ClusterID))
	}
	if changed(&j.leader, s.Leader) {
		j.log.Info("etcd has a new leader", hexField("member", s.Leader), zap.Uint64("term", s.Term))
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
