package checker

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
)

// CrowdName is part of every key of the crowd, which sends no Txn of its own.
const CrowdName = "crowd"

// crowdRun is how many operations each caller makes in a row.
const crowdRun = 60

// crowd has many callers of one client make the same kind of call at once, each on registers of its own.
type crowd []*registers

func newCrowd(r *run) (c crowd) {
	for i := range r.cfg.Crowd {
		h := newRegisters(r)
		h.name = fmt.Sprint(CrowdName, i)
		c = append(c, h)
	}
	return c
}

func (c crowd) step(ctx context.Context, w *worker) {
	choice := []int{chooseGet, chooseRange, choosePut, choosePut, chooseDelete}[w.random.IntN(5)]
	var callers sync.WaitGroup
	for _, h := range c {
		own := &worker{run: w.run, id: w.id, cli: w.cli, random: rand.New(rand.NewPCG(w.random.Uint64(), 0))}
		callers.Go(func() {
			for i := 0; i < crowdRun && ctx.Err() == nil; i++ {
				h.operate(ctx, own, choice)
			}
		})
	}
	callers.Wait()
}

func (c crowd) check() (err error) {
	for _, h := range c {
		err = errors.Join(err, h.check())
	}
	return err
}
