package main

import (
	"bytes"
	"fmt"
	"html"
	"math"
	"time"

	"github.com/outrigger/outrigger/tests/load"
	"github.com/outrigger/outrigger/tests/round"
)

// The chart has no background, so its colours are mid-tones that show on white and on black.
const ink, servedColour, failedColour = "#768390", "#2f81f7", "#e5534b"

// The layout, in pixels.
const (
	chartWidth, plotLeft, plotRight = 800.0, 64.0, 784.0
	headHeight, footHeight          = 56.0, 40.0
	captionHeight, plotHeight       = 34.0, 110.0
)

const (
	// barSpan is the time that one bar stands for.
	barSpan = 100 * time.Millisecond
	// The log scale starts at 1 ms, and spans this many powers of ten.
	decades = 4
)

// A drawing is an SVG image of a round.
type drawing struct {
	bytes.Buffer
	round.Record
}

// chart draws one panel per contender, all on the same scales.
func chart(fault string, r round.Record, results []result) []byte {
	d := &drawing{Record: r}
	bottom := headHeight + float64(len(results))*(captionHeight+plotHeight)
	fmt.Fprintf(d, `<svg xmlns="http://www.w3.org/2000/svg" width="%.0f" height="%.0f" viewBox="0 0 %.0[1]f %.0[2]f" font-family="sans-serif" font-size="13">`+"\n",
		chartWidth, bottom+footHeight)
	title := "Slowest call started in each " + fmt.Sprint(barSpan.Milliseconds()) + " ms: " + fault
	fmt.Fprintf(d, "<title>%s</title>\n", html.EscapeString(title))
	d.text(plotLeft, 20, `font-size="16" font-weight="bold"`, title)
	for i, key := range []struct{ paint, meaning string }{{fill(servedColour), "all answered"}, {fill(failedColour), "some failed"}, {faultShade(), "during the fault"}} {
		x := plotLeft + 130*float64(i)
		d.rect(x, 34, 12, 12, key.paint)
		d.text(x+18, 45, "", key.meaning)
	}
	for i, out := range results {
		d.panel(headHeight+float64(i+1)*(captionHeight+plotHeight), out)
	}
	step := max(r.End.Sub(r.Injected)/10, time.Second).Round(time.Second)
	for at := r.Injected; at.Before(r.End); at = at.Add(step) {
		d.text(d.x(at), bottom+17, `text-anchor="middle"`, fmt.Sprintf("%.0f", at.Sub(r.Injected).Seconds()))
	}
	d.text((plotLeft+plotRight)/2, bottom+35, `text-anchor="middle"`, "seconds since the fault began")
	d.WriteString("</svg>\n")
	return d.Bytes()
}

func (d *drawing) panel(bottom float64, out result) {
	top, all := bottom-plotHeight, load.Summarize(out.calls)
	d.text(plotLeft, top-8, `font-weight="bold"`, out.name)
	d.text(plotRight, top-8, `text-anchor="end"`, fmt.Sprintf("%d of %d calls failed, slowest %d ms", all.Failed, all.Calls, all.Slowest.Milliseconds()))
	d.rect(d.x(d.Injected), top, d.x(d.Healing)-d.x(d.Injected), plotHeight, faultShade())
	for i, label := range [decades + 1]string{"1 ms", "10 ms", "100 ms", "1 s", "10 s"} {
		y := bottom - plotHeight*float64(i)/decades
		d.rect(plotLeft, y, plotRight-plotLeft, 1, fill(ink)+` fill-opacity="0.35"`)
		d.text(plotLeft-8, y+4, `text-anchor="end"`, label)
	}
	bars := make([][]load.Call, d.End.Sub(d.Start)/barSpan+1)
	for _, call := range out.calls {
		i := call.Start.Sub(d.Start) / barSpan
		bars[i] = append(bars[i], call)
	}
	for i, calls := range bars {
		if len(calls) == 0 {
			continue
		}
		s, colour := load.Summarize(calls), servedColour
		if s.Failed > 0 {
			colour = failedColour
		}
		height := min(max(plotHeight*math.Log10(s.Slowest.Seconds()*1000)/decades, 2), plotHeight)
		from := d.Start.Add(time.Duration(i) * barSpan)
		d.rect(d.x(from), bottom-height, 0.8*(d.x(from.Add(barSpan))-d.x(from)), height, fill(colour))
	}
}

func (d *drawing) x(t time.Time) float64 {
	return plotLeft + (plotRight-plotLeft)*t.Sub(d.Start).Seconds()/d.End.Sub(d.Start).Seconds()
}

func (d *drawing) rect(x, y, width, height float64, paint string) {
	fmt.Fprintf(d, `<rect x="%.1f" y="%.1f" width="%.1f" height="%.1f" %s/>`+"\n", x, y, width, height, paint)
}

func (d *drawing) text(x, y float64, attributes, text string) {
	fmt.Fprintf(d, `<text x="%.1f" y="%.1f" %s %s>%s</text>`+"\n", x, y, fill(ink), attributes, html.EscapeString(text))
}

func fill(colour string) string { return `fill="` + colour + `"` }

func faultShade() string { return fill(ink) + ` fill-opacity="0.18"` }
