package main

import (
	"cmp"
	"log"
	"maps"
	"path"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
	"github.com/outrigger/outrigger/tests/round"
)

const (
	// soakParts is the number of rows. Each is judged against the first.
	soakParts = 5
	// A sample may catch a connection or a probe on its way, so flat has some slack.
	memorySlack, goroutineSlack = 1.1, 5
)

// soakPart is a stretch of the soak, with one sample per fault.
type soakPart struct {
	kilobytes, goroutines               []float64
	processKilobytes, processGoroutines []float64
	calls, failed, leasesLost           int
	// makers sums over the samples the live kilobytes that each function has allocated.
	makers map[string]float64
}

func measureSoak(b *bench) {
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	runtime.MemProfileRate = 1 // so that every live object can be traced to its maker
	c := b.cluster(etcdtest.Config{})
	cli := b.connect(load.Outrigger(), relayed(c))
	b.printf("\nEach fault lasts %v.\n", b.hold)
	b.table("Until", "Faults", "Calls", "Failed", "Leases lost", "Heap, KB", "Goroutines", "Whole process, KB", "Its goroutines")
	faults, played := etcdtest.Faults(), 0
	next := func(part *soakPart) {
		fault := faults[played%len(faults)]
		// Each has a run of its own, because a run's record grows.
		b.step(fault.Name, func() {
			run := b.keep(load.Start(b.bounded(), cli, load.Config{}))
			must(round.Timed(fault.Inject, b.hold).Play(b.ctx, c))
			b.verify(c, run)
			s, lost := run.Summary(time.Time{}, time.Time{}), run.LeasesLost(time.Time{}, time.Time{})
			part.calls, part.failed, part.leasesLost = part.calls+s.Calls, part.failed+s.Failed, part.leasesLost+lost
		})
		part.sample(fault.Name)
		played++
	}
	warmUp := newSoakPart()
	for range faults {
		next(warmUp)
	}
	warmUp.report(&b.page, "warm-up", warmUp)
	var parts []*soakPart
	for start := time.Now(); len(parts) < soakParts; {
		part := newSoakPart()
		parts = append(parts, part)
		for len(part.kilobytes) == 0 || time.Since(start) < b.soak*time.Duration(len(parts))/soakParts {
			next(part)
		}
		part.report(&b.page, time.Since(start).Round(time.Second).String(), parts[0])
	}
	reportGrowth(&b.page, warmUp, parts[soakParts-1])
}

func newSoakPart() *soakPart { return &soakPart{makers: map[string]float64{}} }

func (s *soakPart) report(p *page, name string, baseline *soakPart) {
	kilobytes, goroutines := median(s.kilobytes), median(s.goroutines)
	p.row(name, len(s.kilobytes), s.calls, s.failed, s.leasesLost,
		p.judge(kilobytes <= memorySlack*median(baseline.kilobytes), whole(kilobytes)),
		p.judge(goroutines <= goroutineSlack+median(baseline.goroutines), whole(goroutines)),
		whole(median(s.processKilobytes)), whole(median(s.processGoroutines)))
}

// reportGrowth names the functions whose live memory grew most, which is where to look for a leak.
func reportGrowth(p *page, first, last *soakPart) {
	growth := func(maker string) float64 { return last.mean(maker) - first.mean(maker) }
	makers := slices.SortedFunc(maps.Keys(last.makers), func(a, b string) int { return cmp.Compare(growth(b), growth(a)) })
	p.table("Grew most", "Warm-up, KB", "Last row, KB")
	for _, maker := range makers[:min(len(makers), 5)] {
		p.row("`"+maker+"`", whole(first.mean(maker)), whole(last.mean(maker)))
	}
}

func (s *soakPart) mean(maker string) float64 { return s.makers[maker] / float64(len(s.kilobytes)) }

// functions names those of a stack, innermost first.
func functions(stack []uintptr) (names []string) {
	for frames, more := runtime.CallersFrames(stack), true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		names = append(names, frame.Function)
	}
	return names
}

// makerOf returns the innermost function of a stack that is outside the standard library.
func makerOf(stack []uintptr) string {
	names := functions(stack)
	return path.Base(names[max(0, slices.IndexFunc(names, func(name string) bool {
		host, _, nested := strings.Cut(name, "/")
		return nested && strings.Contains(host, ".")
	}))])
}

func (s *soakPart) sample(fault string) {
	bytes, all := footprint() // its collections also bring the heap profile up to date
	s.processKilobytes, s.processGoroutines = append(s.processKilobytes, bytes/1024), append(s.processGoroutines, all)
	var kilobytes, goroutines float64
	for _, site := range profile(func(into []runtime.MemProfileRecord) (int, bool) { return runtime.MemProfile(into, false) }) {
		if site.InUseBytes() > 0 && !scaffolding(site.Stack()) {
			kilobytes += float64(site.InUseBytes()) / 1024
			s.makers[makerOf(site.Stack())] += float64(site.InUseBytes()) / 1024
		}
	}
	for _, goroutine := range profile(runtime.GoroutineProfile) {
		if !scaffolding(goroutine.Stack()) {
			goroutines++
		}
	}
	s.kilobytes, s.goroutines = append(s.kilobytes, kilobytes), append(s.goroutines, goroutines)
	log.Printf("after %s: %.0f KB, %.0f goroutines, %d leases lost in this row", fault, kilobytes, goroutines, s.leasesLost)
}

func profile[Record any](read func([]Record) (int, bool)) (records []Record) {
	for {
		n, fitted := read(records)
		if fitted {
			return records[:n]
		}
		records = make([]Record, 2*n)
	}
}

// scaffolding tells whether a stack is the test cluster's or a sample's, or makes a goroutine's record, which Go never frees.
func scaffolding(stack []uintptr) bool {
	return slices.ContainsFunc(functions(stack), func(name string) bool {
		return strings.Contains(name, "/etcdtest.") || name == "main.(*soakPart).sample" || name == "runtime.newproc1"
	})
}
