package main

import "github.com/outrigger/outrigger/tests/harm"

func measureHeavy(b *bench) {
	b.printf("\nEach pair is clientv3 / Outrigger.\n")
	b.table("Scenario", "Failed calls", "Time, s", "CPU, s", "MB sent", "Dials", "Hedges", "Ejections")
	for _, s := range harm.Scenarios(true) {
		b.measure(s.Name, func() {
			stock, ours, err := s.Compare(b.ctx)
			check(err)
			most := s.Limits(stock)
			pair := func(met bool, places int, figure func(harm.Result) float64) string {
				return decimals(places, figure(stock)) + " / " + b.judge(met, decimals(places, figure(ours)))
			}
			b.row(s.Name,
				pair(ours.Failed <= most.Failed, 0, func(r harm.Result) float64 { return float64(r.Failed) }),
				pair(true, 1, func(r harm.Result) float64 { return r.Took.Seconds() }),
				pair(true, 1, func(r harm.Result) float64 { return r.CPU.Seconds() }),
				pair(ours.BytesSent <= most.BytesSent, 1, func(r harm.Result) float64 { return float64(r.BytesSent) / 1e6 }),
				pair(ours.Dials <= most.Dials, 0, func(r harm.Result) float64 { return float64(r.Dials) }),
				b.judge(ours.Hedges <= most.Hedges, ours.Hedges), ours.Ejections)
		})
	}
}
