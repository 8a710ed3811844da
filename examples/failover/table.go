package main

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/outrigger/outrigger/tests/load"
)

// A result is how one runner fared in one round.
type result struct {
	runner *runner
	round  round
	calls  load.Summary
}

// A column is one measure in the final table.
type column struct {
	title string
	cell  func(result) string
}

func columns() []column {
	return []column{
		{"calls", func(r result) string { return strconv.Itoa(r.calls.Calls) }},
		{"failed", func(r result) string { return strconv.Itoa(r.calls.Failed) }},
		{"worst read", func(r result) string { return brief(r.calls.Get.Slowest) }},
		{"worst write", func(r result) string { return brief(max(r.calls.Put.Slowest, r.calls.Swap.Slowest)) }},
		{"watch lag", func(r result) string { return brief(r.runner.load.WatchLag(r.round.start, r.round.end)) }},
		{"leases lost", func(r result) string { return strconv.Itoa(r.runner.load.LeasesLost(r.round.start, r.round.end)) }},
	}
}

func printTable(out io.Writer, d *demo) {
	fmt.Fprintln(out)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	printRow := func(fault, gap, client string, cell func(column) string) {
		cells := []string{fault, gap, client}
		for _, c := range columns() {
			cells = append(cells, fmt.Sprintf("%*s", len(c.title), cell(c)))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	printRow("fault", "etcd gap", "client", func(c column) string { return c.title })
	rounds, _ := d.progress()
	for _, round := range rounds {
		fault, gap := round.fault.Name, fmt.Sprintf("%8s", brief(d.gauge.Gap(round.start, round.end)))
		for _, r := range d.runners {
			res := result{runner: r, round: round, calls: r.load.Summary(round.start, round.end)}
			printRow(fault, gap, r.name, func(c column) string { return c.cell(res) })
			fault, gap = "", ""
		}
	}
	table.Flush()
	fmt.Fprintln(out, "\netcd gap: the longest time that no member served a read. No client can beat it.")
	fmt.Fprintln(out, "watch lag: the longest time from a write's acknowledgement to its event.")
}

func brief(d time.Duration) string {
	if d < time.Second {
		return fmt.Sprintf("%d ms", d.Milliseconds())
	}
	return fmt.Sprintf("%.2f s", d.Seconds())
}
