package main

import (
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/term"

	"github.com/outrigger/outrigger/tests/load"
)

// show reports the demo's progress until stop is called: as a timeline on a
// terminal, and as plain lines anywhere else.
func show(d *demo, out io.Writer) (stop func()) {
	draw, interval := (&plainLog{demo: d, out: out}).draw, time.Second
	if file, ok := out.(*os.File); ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb" {
		t := &timeline{demo: d, terminal: file, colour: os.Getenv("NO_COLOR") == ""}
		draw, interval = t.draw, 200*time.Millisecond
	}
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for tick := time.Tick(interval); ; {
			select {
			case <-tick:
				draw()
			case <-stopping:
				draw()
				return
			}
		}
	}()
	return func() { close(stopping); <-stopped }
}

// A plainLog prints each event once, and running totals at each draw.
type plainLog struct {
	demo    *demo
	out     io.Writer
	printed int // events
}

func (p *plainLog) draw() {
	_, events := p.demo.progress()
	for _, e := range events[p.printed:] {
		fmt.Fprintf(p.out, "%5.1fs  -- %s\n", e.at.Seconds(), e.text)
	}
	p.printed = len(events)
	line := fmt.Sprintf("%5.1fs", time.Since(p.demo.began).Seconds())
	for i, run := range p.demo.runs {
		line += fmt.Sprintf("  %s: %s", p.demo.contenders[i].Name, totals(run.Calls(time.Time{}, time.Time{})))
	}
	fmt.Fprintln(p.out, line)
}

// slow is the duration from which a call counts as held up.
const slow = 250 * time.Millisecond

func totals(calls []load.Call) string {
	var ok, stuck, failed int
	for _, call := range calls {
		switch {
		case call.Err != nil:
			failed++
		case !call.Pending:
			ok++
		case call.Duration >= slow:
			stuck++
		}
	}
	return fmt.Sprintf("%5d ok %4d stuck %4d failed", ok, stuck, failed)
}
