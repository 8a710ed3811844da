package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/term"

	"github.com/outrigger/outrigger/tests/load"
	"github.com/outrigger/outrigger/tests/round"
)

// ANSI styles.
const bold, dim, red, green, yellow, magenta = "1", "2", "31", "32", "33", "35"

const labelWidth = 9

// A timeline redraws itself in place on a terminal. Each cell stands for the
// worst call that started in its slice of time.
type timeline struct {
	demo     *demo
	terminal *os.File
	colour   bool
	height   int // of the last frame
}

// An axis maps time to cells.
type axis struct {
	origin time.Time
	step   time.Duration
	cells  int
}

func (a axis) cell(t time.Time) int { return min(max(int(t.Sub(a.origin)/a.step), 0), a.cells-1) }

func (t *timeline) draw() {
	width, _, err := term.GetSize(int(t.terminal.Fd()))
	if err != nil || width == 0 {
		width = 80
	}
	cells := max(width-labelWidth-1, 10)
	span := max(t.demo.planned(), time.Since(t.demo.began))
	lines := t.frame(axis{t.demo.began, span / time.Duration(cells), cells})

	// Wrapping is off during the write, as a wrapped line would spoil the count.
	const wrapOff, wrapOn, clearLine = "\x1b[?7l", "\x1b[?7h", "\r\x1b[K"
	screen := wrapOff + strings.Repeat("\x1b[A", t.height)
	for _, line := range lines {
		screen += clearLine + line + "\n"
	}
	_, _ = t.terminal.WriteString(screen + wrapOn)
	t.height = len(lines)
}

func (t *timeline) frame(a axis) []string {
	rounds, events := t.demo.progress()
	status := "all members healthy"
	if len(events) > 0 {
		status = events[len(events)-1].text
	}
	lines := []string{
		row(fmt.Sprintf("%.0f s", time.Since(a.origin).Seconds()), t.paint(bold, status)),
		row("fault", t.paint(magenta, t.faultBars(a, rounds))),
	}
	for i, run := range t.demo.runs {
		calls := run.Calls(a.origin, time.Time{})
		lines = append(lines, "",
			t.paint(bold, fmt.Sprintf("%-10s", t.demo.contenders[i].Name))+totals(calls),
			row("  reads", t.strip(a, calls, true)),
			row("  writes", t.strip(a, calls, false)),
		)
	}
	legend := ""
	for _, g := range grades() {
		legend += t.paint(g.style, g.symbol) + " " + t.paint(dim, g.meaning) + "  "
	}
	return append(lines, "", row("", legend))
}

func row(label, content string) string { return fmt.Sprintf("%-*s%s", labelWidth, label, content) }

func (t *timeline) paint(style, text string) string {
	if !t.colour {
		return text
	}
	return "\x1b[" + style + "m" + text + "\x1b[0m"
}

// faultBars draws a bar for each fault, with the name starting inside it.
func (t *timeline) faultBars(a axis, rounds []round.Record) string {
	cells := []rune(strings.Repeat(" ", a.cells))
	for n, r := range rounds {
		if r.Injected.IsZero() {
			continue
		}
		if r.Healing.IsZero() {
			r.Healing = time.Now()
		}
		first, last := a.cell(r.Injected), a.cell(r.Healing)
		for i := first; i <= last; i++ {
			cells[i] = '━'
		}
		copy(cells[first:], []rune("┣"+t.demo.faults[n].Name))
	}
	return string(cells)
}

// A grade is how a cell looks.
type grade struct {
	from                   time.Duration
	symbol, style, meaning string
}

// grades goes from best to worst. The last is for failures.
func grades() []grade {
	return []grade{
		{0, "▁", green, "fast"},
		{50 * time.Millisecond, "▂", green, "over 50 ms"},
		{slow, "▄", yellow, "over 250 ms"},
		{2 * time.Second, "█", yellow, "over 2 s"},
		{0, "×", red, "failed"},
	}
}

func (t *timeline) strip(a axis, calls []load.Call, reads bool) string {
	scale := grades()
	failed := len(scale) - 1
	worst := map[int]int{}
	for _, call := range calls {
		if (call.Kind == load.Get) != reads {
			continue
		}
		level := failed
		if call.Err == nil {
			for level--; call.Duration < scale[level].from; level-- {
			}
		}
		cell := a.cell(call.Start)
		worst[cell] = max(worst[cell], level)
	}
	var strip strings.Builder
	for cell := range a.cells {
		if level, ok := worst[cell]; ok {
			strip.WriteString(t.paint(scale[level].style, scale[level].symbol))
		} else {
			strip.WriteByte(' ')
		}
	}
	return strip.String()
}
