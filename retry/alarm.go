package retry

import "time"

// alarm starts an attempt's supervisor if the attempt is overdue. Nearly all are
// stopped in time, and are then used again.
type alarm struct {
	timer   *time.Timer
	attempt *attempt
}

func (c *Caller) setAlarm(a *attempt) *alarm {
	a.supervised.Add(1)
	if al, ok := c.alarms.Get().(*alarm); ok {
		al.attempt = a
		al.timer.Reset(a.patience())
		return al
	}
	al := &alarm{attempt: a}
	al.timer = time.AfterFunc(a.patience(), func() { al.attempt.supervise() })
	return al
}

func (c *Caller) clearAlarm(al *alarm) {
	if al != nil && al.timer.Stop() {
		al.attempt.supervised.Done()
		al.attempt = nil
		c.alarms.Put(al)
	}
}
