package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/internal/wait"
	"github.com/outrigger/outrigger/tests/load"
)

// patience turns a hang into an error.
const patience = 2 * time.Minute

// A bench is to a section what a testing.T is to a test: an error ends the step
// that met it, and what a step has opened is closed when it ends.
type bench struct {
	options
	page
	ctx      context.Context
	cleanups []func()
}

// A failure is the panic by which check ends a step.
type failure struct{ error }

func check(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// try runs a step, and returns the error that ended it.
func (b *bench) try(step func()) (err error) {
	outer := b.cleanups
	b.cleanups = nil
	defer func() {
		for _, cleanup := range slices.Backward(b.cleanups) {
			cleanup()
		}
		b.cleanups = outer
		switch cause := recover().(type) {
		case nil:
		case failure:
			err = cause.error
		default:
			panic(cause)
		}
	}()
	step()
	return nil
}

// step runs a step whose error also ends the one around it.
func (b *bench) step(name string, step func()) {
	if err := b.try(step); err != nil {
		check(fmt.Errorf("%s: %w", name, err))
	}
}

// measure runs the step that measures a row, unless -cells leaves it out.
func (b *bench) measure(row string, step func()) {
	if b.cells.MatchString(row) {
		b.step(row, step)
	}
}

func (b *bench) cleanup(f func()) { b.cleanups = append(b.cleanups, f) }

func (b *bench) bounded() context.Context {
	ctx, cancel := context.WithTimeout(b.ctx, patience)
	b.cleanup(cancel)
	return ctx
}

func (b *bench) sleep(d time.Duration) { check(wait.For(b.ctx, d)) }

func (b *bench) cluster(cfg etcdtest.Config) *etcdtest.Cluster {
	c := must(etcdtest.Start(b.ctx, cfg))
	b.cleanup(func() { c.Close() })
	return c
}

func (b *bench) connect(who load.Contender, cfg clientv3.Config) *clientv3.Client {
	if cfg.Logger == nil {
		cfg.Logger = zap.NewNop()
	}
	cli := must(who.Connect(cfg))
	b.cleanup(func() { cli.Close() })
	return cli
}

// ready returns an Outrigger client that knows all its members.
func (b *bench) ready(cfg clientv3.Config, opts ...client.Option) *clientv3.Client {
	cli := b.connect(load.Outrigger(opts...), cfg)
	check(load.AwaitReady(b.bounded(), cli))
	return cli
}

// keep takes the result of starting a run.
func (b *bench) keep(run *load.Run, err error) *load.Run {
	b.cleanup(must(run, err).Close)
	return run
}

// verify stops a run of Outrigger's, and checks its writes and events.
func (b *bench) verify(c *etcdtest.Cluster, run *load.Run) {
	check(run.Verify(b.bounded(), c.Admin(), load.NotApplied))
}

func (b *bench) gauge(c *etcdtest.Cluster) *load.Gauge {
	g := must(load.StartGauge(c))
	b.cleanup(g.Close)
	return g
}

// metric sums a metric over the members.
func (b *bench) metric(c *etcdtest.Cluster, name string, labels ...string) (sum float64) {
	for _, m := range c.Members() {
		sum += must(m.Metric(b.ctx, name, labels...))
	}
	return sum
}

// relayed reaches the members through the relays, where faults are injected.
func relayed(c *etcdtest.Cluster) clientv3.Config {
	return clientv3.Config{Endpoints: c.Endpoints(), TLS: c.ClientTLS(), Logger: zap.NewNop()}
}

// direct reaches the given members, or all, past the relays, which run in this process and would blur its costs.
func direct(c *etcdtest.Cluster, members ...*etcdtest.Member) clientv3.Config {
	if len(members) == 0 {
		members = c.Members()
	}
	cfg := relayed(c)
	cfg.Endpoints = nil
	for _, m := range members {
		cfg.Endpoints = append(cfg.Endpoints, m.DirectEndpoint())
	}
	return cfg
}
