package etcdtest

import (
	"context"
	"fmt"
	"strconv"
	"strings"
)

// Connections counts the connections to the member's endpoint: those open now,
// and all that it has accepted.
func (m *Member) Connections() (open, total int) {
	return int(m.clientRelay.open.Load()), int(m.clientRelay.accepted.Load())
}

// BytesSent counts what the member has sent through its endpoint, whether or not it arrived.
func (m *Member) BytesSent() int64 { return m.replies.taken.Load() }

// Metric reads the member's /metrics, bypassing the relay, and sums the series
// of that name which have all the given labels, each written "name=value":
//
//	m.Metric(ctx, "grpc_server_started_total", "grpc_method=Range")
//
// A name that the member does not export is an error. Counters restart with
// the process, and include the Range and Status calls that Leader, Follower
// and WaitHealthy make.
func (m *Member) Metric(ctx context.Context, name string, labels ...string) (float64, error) {
	ctx, cancel := context.WithTimeout(ctx, waitLimit)
	defer cancel()
	page, _, err := get(ctx, m.metricsPort, "/metrics")
	if err != nil {
		return 0, fmt.Errorf("metrics of %s: %w", m, err)
	}
	return sumSeries(string(page), name, labels)
}

func sumSeries(page, name string, labels []string) (sum float64, err error) {
	var wanted []string
	for _, label := range labels {
		key, value, ok := strings.Cut(label, "=")
		if !ok {
			return 0, fmt.Errorf("label %q is not of the form name=value", label)
		}
		wanted = append(wanted, ","+key+"="+strconv.Quote(strings.Trim(value, `"`)))
	}
	known := false
series:
	for line := range strings.Lines(page) {
		if !strings.HasPrefix(line, name+"{") && !strings.HasPrefix(line, name+" ") {
			continue
		}
		known = true
		line = strings.Replace(strings.TrimSpace(line), "{", ",", 1) // a comma before every label
		for _, label := range wanted {
			if !strings.Contains(line, label) {
				continue series
			}
		}
		value, err := strconv.ParseFloat(line[strings.LastIndexByte(line, ' ')+1:], 64)
		if err != nil {
			return 0, fmt.Errorf("metric %s: %w", name, err)
		}
		sum += value
	}
	if !known {
		return 0, fmt.Errorf("no metric is named %s", name)
	}
	return sum, nil
}
