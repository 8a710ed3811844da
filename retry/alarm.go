package retry

import "time"

// alarm starts an attempt's supervisor if the attempt may be overdue. Nearly all are
// stopped in time, and are then used again.
type alarm struct {
	timer   *time.Timer
	attempt *attempt
	due     time.Time
}

func (c *Caller) setAlarm(a *attempt) *alarm {
	a.supervised.Add(1)
	wait := min(a.conn.Patience(a.call.plan.class), checkInterval) + a.conn.Allowance(a.sent)
	if al, ok := c.alarms.Get().(*alarm); ok {
		al.attempt, al.due = a, a.sent.Add(wait)
		al.timer.Reset(wait)
		return al
	}
	al := &alarm{attempt: a, due: a.sent.Add(wait)}
	al.timer = time.AfterFunc(wait, func() { al.attempt.supervise(al.due) })
	return al
}

func (c *Caller) clearAlarm(al *alarm) {
	if al != nil && al.timer.Stop() {
		al.attempt.supervised.Done()
		al.attempt = nil
		c.alarms.Put(al)
	}
}
