package main

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"
)

// printTable counts each call toward the round in which it started.
func printTable(out io.Writer, d *demo) {
	fmt.Fprintln(out)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	titles := []string{"calls", "failed", "worst read", "worst write", "watch lag", "leases lost"}
	fmt.Fprintln(table, "fault\tetcd gap\tclient\t"+strings.Join(titles, "\t"))
	rounds, _ := d.progress()
	for n, r := range rounds {
		lead := fmt.Sprintf("%s\t%8s", d.faults[n].Name, brief(d.gauge.Gap(r.Start, r.End)))
		for i, run := range d.runs {
			s := run.Summary(r.Start, r.End)
			figures := []any{s.Calls, s.Failed, brief(s.Get.Slowest), brief(max(s.Put.Slowest, s.Swap.Slowest)),
				brief(run.WatchLag(r.Start, r.End)), run.LeasesLost(r.Start, r.End)}
			fmt.Fprintf(table, "%s\t%s", lead, d.contenders[i].Name)
			for column, figure := range figures {
				fmt.Fprintf(table, "\t%*v", len(titles[column]), figure)
			}
			fmt.Fprintln(table)
			lead = "\t"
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
