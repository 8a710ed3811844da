package retry

import (
	"time"

	"github.com/outrigger/outrigger/internal/timing"
)

// overdueTimer starts an attempt's supervisor if the attempt may be overdue. Nearly all are
// stopped in time, and are then used again.
type overdueTimer struct {
	timer   *time.Timer
	attempt *attempt
	due     time.Time
}

func (c *caller) startTimer(a *attempt) *overdueTimer {
	a.supervised.Add(1)
	wait := min(a.conn.Patience(a.request.Plan.Class), timing.Recheck) + a.conn.Allowance(a.sent)
	if t, ok := c.timers.Get().(*overdueTimer); ok {
		t.attempt, t.due = a, a.sent.Add(wait)
		t.timer.Reset(wait)
		return t
	}
	t := &overdueTimer{attempt: a, due: a.sent.Add(wait)}
	t.timer = time.AfterFunc(wait, func() { t.attempt.supervise(t.due) })
	return t
}

func (c *caller) stopTimer(t *overdueTimer) {
	if t != nil && t.timer.Stop() {
		t.attempt.supervised.Done()
		t.attempt = nil
		c.timers.Put(t)
	}
}
