// Command bench compares Outrigger with clientv3 on the test cluster, and writes the
// manual's tables and chart. It exits with status 1 if a target is missed.
//
//	go run ./tests/bench
package main

import (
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
	// out is the directory for the pages and the chart.
	out string
	// cells selects rows of the healthy section.
	cells *regexp.Regexp
	// hold is how long a fault lasts, cell how long a healthy row is measured, and soak how long the soak runs.
	hold, cell, soak time.Duration
	// setups is how many the sweep draws, with seeds from seed on.
	setups, seed uint64
}

// A section measures one thing, and writes it up as one page.
type section struct {
	name, title string
	run         func(context.Context, options, *page) error
}

func sections() []section {
	return []section{
		{"faults", "Under faults", measureFaults},
		{"healthy", "On a healthy cluster", measureHealthy},
		{"sweep", "Do no harm", measureSweep},
		{"cost", "Cost", measureCost},
		{"fleet", "At fleet scale", measureFleet},
		{"soak", "Soak", measureSoak},
	}
}

func main() {
	harm.Main()
	log.SetFlags(0)
	opts, only := options{cells: regexp.MustCompile("")}, regexp.MustCompile("")
	flag.StringVar(&opts.out, "out", "docs/results", "`directory` for the pages and the chart")
	flag.TextVar(only, "only", only, "run the sections that match this `regexp`: faults, healthy, sweep, cost, fleet, soak")
	flag.TextVar(opts.cells, "cells", opts.cells, "measure the healthy rows that match this `regexp`")
	flag.DurationVar(&opts.hold, "hold", 8*time.Second, "how long each fault lasts")
	flag.DurationVar(&opts.cell, "cell", 6*time.Second, "how long each healthy row is measured")
	flag.DurationVar(&opts.soak, "soak", 10*time.Minute, "how long the soak runs")
	flag.Uint64Var(&opts.setups, "setups", 200, "how many set-ups the sweep draws")
	flag.Uint64Var(&opts.seed, "seed", 1, "the seed of the sweep's first set-up")
	flag.Parse()
	if err := run(only, opts); err != nil {
		log.Fatal(err)
	}
}

func run(only *regexp.Regexp, opts options) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := os.MkdirAll(opts.out, 0o755); err != nil {
		return err
	}
	ran, missed := 0, 0
	for _, s := range sections() {
		if !only.MatchString(s.name) {
			continue
		}
		p := &page{}
		p.printf("# %s\n\n<!-- Written by `go run ./tests/bench -only %s`. -->\n\nSee the [method](../benchmarks.md). A figure in bold misses its target.\n", s.title, s.name)
		if err := s.run(ctx, opts, p); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
		if err := os.WriteFile(filepath.Join(opts.out, s.name+".md"), p.text.Bytes(), 0o644); err != nil {
			return err
		}
		ran, missed = ran+1, missed+p.missed
	}
	switch {
	case ran == 0:
		return fmt.Errorf("-only %q matches no section", only)
	case missed > 0:
		return fmt.Errorf("%d figures miss their targets", missed)
	}
	return nil
}
