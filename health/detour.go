package health

import (
	"slices"
	"time"
)

// A detour lasts firstDetour after its last call has ended unanswered, and twice as long
// each time that it is needed again soon.
const firstDetour, maxDetour = time.Second, 32 * time.Second

// detour keeps calls of one shape, and larger ones, from a member that has left one
// unanswered while it answered others. That costs little, so it takes no verdict.
type detour struct {
	shape Shape
	// open counts the stuck calls that are still in flight.
	open int
	// until is set once one has ended unanswered. The detour ends then, or for
	// writes, which are too dear to try with, once a probe of their shape has passed.
	until  time.Time
	length time.Duration
	// ended detours are kept for a while, for their length.
	ended bool
}

func (s Shape) covers(other Shape) bool {
	return s.Method == other.Method && s.Class.writes() == other.Class.writes() &&
		(s.Class.writes() || s.Class == other.Class) && other.Size >= s.Size/2
}

func (m *member) detourFor(shape Shape) *detour {
	for _, d := range m.detours {
		if d.shape.Method == shape.Method && d.shape.Class == shape.Class {
			return d
		}
	}
	return nil
}

func (*machine) stuck(_ time.Time, m *member, shape Shape) {
	d := m.detourFor(shape)
	if d == nil {
		d = &detour{ended: true}
		m.detours = append(m.detours, d)
	}
	if d.ended || shape.Size < d.shape.Size {
		d.shape = shape
	}
	d.ended = false
	d.open++
}

func (*machine) unstuck(now time.Time, m *member, shape Shape, answered bool) {
	d := m.detourFor(shape)
	if d == nil || d.open == 0 {
		return
	}
	d.open--
	switch {
	case answered:
		d.ended, d.until = true, now
	case d.ended:
	case d.until.After(now):
		d.until = now.Add(d.length)
	default:
		d.length = min(max(2*d.length, firstDetour), maxDetour)
		d.until = now.Add(d.length)
	}
}

// reviewDetours ends those that have run out, and returns one that waits for its probe, or nil.
func (c *machine) reviewDetours(now time.Time, m *member) (unproven *detour) {
	m.detours = slices.DeleteFunc(m.detours, func(d *detour) bool {
		return d.ended && d.open == 0 && now.Sub(d.until) > 2*d.length
	})
	for _, d := range m.detours {
		switch {
		case d.ended || d.open > 0 || !c.reached(now, d.until):
		case canImitate(d.shape):
			unproven = d
		default:
			d.ended = true
		}
	}
	return unproven
}

func (*machine) imitationDone(now time.Time, m *member, r report) {
	m.imitation.finish(now, r.answer)
	if d := m.detourFor(r.shape); d != nil && r.answer == success {
		d.ended, d.until = true, now
	}
}

// avoided lists the shapes that are to go elsewhere.
func (m *member) avoided() (shapes []Shape) {
	for _, d := range m.detours {
		if !d.ended && !m.Proxy {
			shapes = append(shapes, d.shape)
		}
	}
	return shapes
}
