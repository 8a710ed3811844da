// Package metrics exports what a client does to Prometheus.
//
//	collector := metrics.NewCollector()
//	prometheus.MustRegister(collector)
//	cli, err := client.New(cfg, collector.Option())
//
// Labels are bounded: methods by etcd's API, codes by gRPC's, and endpoints by those
// that the client has now.
package metrics

import (
	"path"
	"strings"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/retry"
)

// Collector is a prometheus.Collector for one client. For several, register one each
// through prometheus.WrapRegistererWith, with a label that tells them apart.
type Collector struct {
	// methods maps the full names of etcd's methods to their labels.
	methods map[string]string

	calls, attempts, hedges, unknown, moves *prometheus.CounterVec
	callSeconds                             *prometheus.HistogramVec
	heldSeconds                             prometheus.Histogram
	dropped                                 prometheus.Counter

	snapshot                   atomic.Pointer[health.Snapshot]
	quorum, term, state, leads *prometheus.Desc
}

// NewCollector returns a collector that is not registered anywhere.
func NewCollector() *Collector {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: "outrigger_" + name, Help: help}, labels)
	}
	seconds := func(name, help string) prometheus.HistogramOpts {
		return prometheus.HistogramOpts{Name: "outrigger_" + name, Help: help, Buckets: prometheus.ExponentialBuckets(0.001, 3, 9)}
	}
	gauge := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc("outrigger_"+name, help, labels, nil)
	}
	c := &Collector{
		methods:     map[string]string{},
		calls:       counter("calls_total", "Unary calls, however many attempts each took.", "method", "code"),
		attempts:    counter("attempts_total", "Tries on a member, hedges included.", "method", "code"),
		hedges:      counter("hedges_total", "Reads sent to a second member.", "method"),
		unknown:     counter("unknown_outcomes_total", "Writes that may or may not have been applied.", "method"),
		moves:       counter("stream_moves_total", "Streams that left their member.", "method"),
		callSeconds: prometheus.NewHistogramVec(seconds("call_seconds", "Duration of unary calls."), []string{"method"}),
		heldSeconds: prometheus.NewHistogram(seconds("held_write_seconds", "Time that writes waited in the client.")),
		dropped:     prometheus.NewCounter(prometheus.CounterOpts{Name: "outrigger_dropped_events_total", Help: "Events missing from the other counters."}),
		quorum:      gauge("quorum", "1 for the present state of the quorum.", "state"),
		term:        gauge("term", "The Raft term."),
		state:       gauge("member_state", "1 for the present state of each endpoint.", "endpoint", "state"),
		leads:       gauge("member_is_leader", "1 for the leader's endpoint.", "endpoint"),
	}
	for _, m := range rpc.Methods() {
		c.methods[m.Name] = m.Name[strings.LastIndex(path.Dir(m.Name), ".")+1:]
	}
	c.snapshot.Store(&health.Snapshot{})
	return c
}

// Option makes a client feed the collector.
func (c *Collector) Option() client.Option {
	return client.WithHooks(client.Hooks{
		StateChanged:  func(s health.Snapshot) { c.snapshot.Store(&s) },
		Event:         c.observe,
		EventsDropped: func(count int) { c.dropped.Add(float64(count)) },
	})
}

func (c *Collector) observe(e retry.Event) {
	method, known := c.methods[e.Method]
	if !known {
		method = "other"
	}
	switch e.Kind {
	case retry.CallEnded:
		c.calls.WithLabelValues(method, status.Code(e.Err).String()).Inc()
		c.callSeconds.WithLabelValues(method).Observe(e.Duration.Seconds())
	case retry.AttemptEnded:
		c.attempts.WithLabelValues(method, status.Code(e.Err).String()).Inc()
	case retry.Hedged:
		c.hedges.WithLabelValues(method).Inc()
	case retry.WriteHeld:
		c.heldSeconds.Observe(e.Duration.Seconds())
	case retry.OutcomeUnknown:
		c.unknown.WithLabelValues(method).Inc()
	case retry.StreamMoved:
		c.moves.WithLabelValues(method).Inc()
	}
}

func (c *Collector) parts() []prometheus.Collector {
	return []prometheus.Collector{c.calls, c.attempts, c.hedges, c.unknown, c.moves, c.callSeconds, c.heldSeconds, c.dropped}
}

// Describe implements prometheus.Collector.
func (c *Collector) Describe(ch chan<- *prometheus.Desc) {
	for _, part := range c.parts() {
		part.Describe(ch)
	}
	for _, desc := range []*prometheus.Desc{c.quorum, c.term, c.state, c.leads} {
		ch <- desc
	}
}

// Collect implements prometheus.Collector.
func (c *Collector) Collect(ch chan<- prometheus.Metric) {
	for _, part := range c.parts() {
		part.Collect(ch)
	}
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		ch <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	s := c.snapshot.Load()
	gauge(c.quorum, 1, s.Quorum.String())
	gauge(c.term, float64(s.Term))
	for _, m := range s.Members {
		endpoint := strings.ToValidUTF8(m.Endpoint, "?")
		gauge(c.state, 1, endpoint, m.State.String())
		if m.Role == health.RoleLeader {
			gauge(c.leads, 1, endpoint)
		}
	}
}
