package main

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strings"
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
		p.printf("| %v ", cell)
	}
	p.printf("|\n")
}

// judge formats a figure, and marks and counts it if it has not met its target.
func (p *page) judge(met bool, format string, figure any) string {
	if met {
		return fmt.Sprintf(format, figure)
	}
	p.missed++
	return "**" + fmt.Sprintf(format, figure) + "**"
}
