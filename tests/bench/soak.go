package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"maps"
	"path"
	"runtime"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/load"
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

func measureSoak(ctx context.Context, opts options, p *page) error {
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	runtime.MemProfileRate = 1 // so that every live object can be traced to its maker
	c, err := etcdtest.Start(ctx, etcdtest.Config{})
	if err != nil {
		return err
	}
	defer c.Close()
	cli, err := outrigger().connect(relayed(c))
	if err != nil {
		return err
	}
	defer cli.Close()

	p.printf("\nOne client carries the standard load, a watch and ten leases through every fault in turn, %v each. "+
		"Its writes and events are checked after each fault, and then a sample is taken. "+
		"Rows give the medians, which must stay within %.0f%% and %d goroutines of the first row after the warm-up. "+
		"That plays each fault once, since maps and timer heaps keep the size of the largest burst of waiting calls. "+
		"The live heap and the goroutines leave out the test cluster's relays, which follow the members' connections to each other, "+
		"the samples themselves, and the records that Go keeps of ended goroutines. The last two columns include those, and stacks.\n",
		opts.hold, (memorySlack-1)*100, goroutineSlack)
	p.table("Until", "Faults", "Calls", "Failed", "Leases lost", "Heap, KB", "Goroutines", "Whole process, KB", "Its goroutines")
	faults, played := etcdtest.Faults(), 0
	next := func(part *soakPart) error {
		fault := faults[played%len(faults)]
		if err := part.endure(ctx, c, cli, catalogued(fault, opts.hold)); err != nil {
			return fmt.Errorf("%s: %w", fault.Name, err)
		}
		part.sample(fault.Name)
		played++
		return nil
	}
	warmUp := newSoakPart()
	for range faults {
		if err := next(warmUp); err != nil {
			return err
		}
	}
	warmUp.report(p, "warm-up", warmUp)
	var parts []*soakPart
	for start := time.Now(); len(parts) < soakParts; {
		part := newSoakPart()
		parts = append(parts, part)
		for len(part.kilobytes) == 0 || time.Since(start) < opts.soak*time.Duration(len(parts))/soakParts {
			if err := next(part); err != nil {
				return err
			}
		}
		part.report(p, time.Since(start).Round(time.Second).String(), parts[0])
	}
	reportGrowth(p, warmUp, parts[soakParts-1])
	return nil
}

func newSoakPart() *soakPart { return &soakPart{makers: map[string]float64{}} }

func (s *soakPart) report(p *page, name string, baseline *soakPart) {
	kilobytes, goroutines := load.Median(s.kilobytes), load.Median(s.goroutines)
	p.row(name, len(s.kilobytes), s.calls, s.failed, s.leasesLost,
		p.judge(kilobytes <= memorySlack*load.Median(baseline.kilobytes), "%.0f", kilobytes),
		p.judge(goroutines <= goroutineSlack+load.Median(baseline.goroutines), "%.0f", goroutines),
		fmt.Sprintf("%.0f", load.Median(s.processKilobytes)), load.Median(s.processGoroutines))
}

// reportGrowth names the functions whose live memory grew most, which is where to look for a leak.
func reportGrowth(p *page, first, last *soakPart) {
	growth := func(maker string) float64 { return last.mean(maker) - first.mean(maker) }
	makers := slices.SortedFunc(maps.Keys(last.makers), func(a, b string) int { return cmp.Compare(growth(b), growth(a)) })
	p.table("Grew most", "Warm-up, KB", "Last row, KB")
	for _, maker := range makers[:min(len(makers), 5)] {
		p.row("`"+maker+"`", fmt.Sprintf("%.0f", first.mean(maker)), fmt.Sprintf("%.0f", last.mean(maker)))
	}
}

func (s *soakPart) mean(maker string) float64 { return s.makers[maker] / float64(len(s.kilobytes)) }

// makerOf returns the innermost function of a stack that is outside the standard library.
func makerOf(stack []uintptr) (function string) {
	for frames, more := runtime.CallersFrames(stack), true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		if host, _, nested := strings.Cut(frame.Function, "/"); nested && strings.Contains(host, ".") {
			return path.Base(frame.Function)
		}
		function = cmp.Or(function, frame.Function)
	}
	return function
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
	log.Printf("after %s: %.0f KB, %.0f goroutines", fault, kilobytes, goroutines)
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
	for frames, more := runtime.CallersFrames(stack), true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		if strings.Contains(frame.Function, "/etcdtest.") || frame.Function == "main.(*soakPart).sample" || frame.Function == "runtime.newproc1" {
			return true
		}
	}
	return false
}

// endure uses a run of its own, because a run's record grows.
func (s *soakPart) endure(ctx context.Context, c *etcdtest.Cluster, cli *clientv3.Client, o ordeal) error {
	setUp, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	run, err := load.Start(setUp, cli, load.Config{})
	if err != nil {
		return err
	}
	defer run.Close()
	if _, err := o.play(ctx, c); err != nil {
		return err
	}
	if err := verify(ctx, c, run); err != nil {
		return err
	}
	summary := run.Summary(time.Time{}, time.Time{})
	s.calls, s.failed = s.calls+summary.Calls, s.failed+summary.Failed
	if lost := run.LeasesLost(time.Time{}, time.Time{}); lost > 0 {
		s.leasesLost += lost
		log.Printf("%s: %d leases lost", o.name, lost)
	}
	return nil
}

// verify stops a run of Outrigger's, and checks its writes and events.
func verify(ctx context.Context, c *etcdtest.Cluster, run *load.Run) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return run.Verify(ctx, c.Admin(), func(err error) bool { return retry.OutcomeOf(err) == retry.NotApplied })
}
