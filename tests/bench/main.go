// Command bench measures Outrigger on the test cluster, and writes the manual's tables
// and chart. It exits with status 1 if a target is missed.
//
//	go run ./tests/bench
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"time"

	"github.com/outrigger/outrigger/tests/harm"
)

// options are the command's flags.
type options struct {
	out              string
	only, cells      regexp.Regexp
	hold, cell, soak time.Duration
	setups, seed     uint64
	watches, leases  int
}

// A section measures one thing, and writes it up as one page.
type section struct {
	name, title string
	run         func(*bench)
	// hold is how long its faults or conditions last, unless the flag is set.
	hold time.Duration
}

func sections() []section {
	return []section{
		{"faults", "Under faults", measureFaults, 6 * time.Second},
		{"recovery", "Recovery from each fault", measureRecovery, 15 * time.Second},
		{"partial", "Partial faults", measurePartial, 15 * time.Second},
		{"watches", "Many watches", measureWatches, 0},
		{"leases", "Many leases", measureLeases, 8 * time.Second},
		{"healthy", "On a healthy cluster", measureHealthy, 0},
		{"throughput", "Many callers", measureThroughput, 0},
		{"heavy", "Under heavy load", measureHeavy, 0},
		{"sweep", "Do no harm", measureSweep, 0},
		{"alarms", "False alarms", measureAlarms, 15 * time.Second},
		{"features", "Exactly-once writes, locks and the proxy", measureFeatures, 0},
		{"cost", "Cost", measureCost, 0},
		{"fleet", "At fleet scale", measureFleet, 3 * time.Second},
		{"soak", "Soak", measureSoak, 6 * time.Second},
	}
}

func main() {
	harm.Main()
	log.SetFlags(0)
	var opts options
	all := regexp.MustCompile("")
	flag.StringVar(&opts.out, "out", "docs/results", "`directory` for the pages and the chart")
	flag.TextVar(&opts.only, "only", all, "run the sections that match this `regexp`; docs/benchmarks.md lists them")
	flag.TextVar(&opts.cells, "cells", all, "measure the rows that match this `regexp`")
	flag.DurationVar(&opts.hold, "hold", 0, "how long each fault or condition lasts, in place of the section's own time")
	flag.DurationVar(&opts.cell, "cell", 6*time.Second, "how long each healthy row is measured")
	flag.DurationVar(&opts.soak, "soak", 10*time.Minute, "how long the soak runs")
	flag.Uint64Var(&opts.setups, "setups", 200, "how many set-ups the sweep draws")
	flag.Uint64Var(&opts.seed, "seed", 1, "the seed of the sweep's first set-up")
	flag.IntVar(&opts.watches, "watches", 100_000, "the most watches that move at once")
	flag.IntVar(&opts.leases, "leases", 20_000, "how many leases outlive the leader")
	flag.Parse()
	if err := run(opts); err != nil {
		log.Fatal(err)
	}
}

func run(opts options) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := os.MkdirAll(opts.out, 0o755); err != nil {
		return err
	}
	ran, missed := 0, 0
	for _, s := range sections() {
		if !opts.only.MatchString(s.name) {
			continue
		}
		b, start := &bench{options: opts, ctx: ctx}, time.Now()
		b.hold = cmp.Or(opts.hold, s.hold)
		b.printf("# %s\n\n<!-- `go run ./tests/bench -only %s` writes this page. -->\n\n", s.title, s.name)
		b.printf("See the [method and targets](../benchmarks.md#%s). A figure in bold misses its target.\n", s.name)
		err := b.try(func() {
			s.run(b)
			b.save(s.name+".md", b.text.Bytes())
		})
		if err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
		log.Printf("%s took %v", s.name, time.Since(start).Round(time.Second))
		ran, missed = ran+1, missed+b.missed
	}
	switch {
	case ran == 0:
		return fmt.Errorf("-only %q matches no section", &opts.only)
	case missed > 0:
		return fmt.Errorf("%d figures miss their targets", missed)
	}
	return nil
}

func (b *bench) save(name string, content []byte) {
	check(os.WriteFile(filepath.Join(b.out, name), content, 0o644))
}
