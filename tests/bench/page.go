package main

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strings"
	"time"
)

// page is a section's Markdown. It is shown on the terminal as it grows.
type page struct {
	text   bytes.Buffer
	missed int
}

func (p *page) printf(format string, args ...any) {
	fmt.Fprintf(io.MultiWriter(&p.text, os.Stdout), format, args...)
}

// table starts a table whose first column is text, and whose others are figures.
func (p *page) table(columns ...string) {
	p.printf("\n| %s |\n|---|%s\n", strings.Join(columns, " | "), strings.Repeat("--:|", len(columns)-1))
}

func (p *page) row(cells ...any) {
	for _, cell := range cells {
		p.printf("| %s ", text(cell))
	}
	p.printf("|\n")
}

// judge marks and counts a figure that has not met its target.
func (p *page) judge(met bool, figure any) string {
	if met {
		return text(figure)
	}
	p.missed++
	return "**" + text(figure) + "**"
}

// text gives a duration in ms, and a fraction with two decimals.
func text(figure any) string {
	switch figure := figure.(type) {
	case time.Duration:
		return fmt.Sprint(figure.Milliseconds())
	case float64:
		return decimals(2, figure)
	}
	return fmt.Sprint(figure)
}

func decimals(n int, figure float64) string { return fmt.Sprintf("%.*f", n, figure) }

func whole(figure float64) string { return decimals(0, figure) }
