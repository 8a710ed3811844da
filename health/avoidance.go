package health

import (
	"slices"
	"time"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/timing"
)

// An avoidance keeps calls of one shape, and larger ones, from a member that has left one
// unanswered while it answered others. That costs little, so it takes no verdict.
type avoidance struct {
	shape rpc.Shape
	// open counts the stuck calls that are still in flight.
	open int
	// until is set once one has ended unanswered. The avoidance ends then, or for
	// writes, which are too dear to try with, once a probe of their shape has passed.
	until  time.Time
	length time.Duration
	// ended avoidances are kept for a while, for their length.
	ended bool
}

func (m *member) avoidanceFor(shape rpc.Shape) *avoidance {
	for _, a := range m.avoidances {
		if a.shape.Method.Name == shape.Method.Name && a.shape.Class == shape.Class {
			return a
		}
	}
	return nil
}

func (m *member) callStuck(shape rpc.Shape) {
	a := m.avoidanceFor(shape)
	if a == nil {
		a = &avoidance{ended: true}
		m.avoidances = append(m.avoidances, a)
	}
	if a.ended || shape.Size < a.shape.Size {
		a.shape = shape
	}
	a.ended = false
	a.open++
}

func (m *member) stuckCallEnded(now time.Time, shape rpc.Shape, answered bool) {
	a := m.avoidanceFor(shape)
	if a == nil || a.open == 0 {
		return
	}
	a.open--
	switch {
	case answered:
		a.ended, a.until = true, now
	case a.ended:
	case a.until.After(now):
		a.until = now.Add(a.length)
	default:
		a.length = backoff.Next(a.length, timing.FirstShapeAvoidance, timing.MaxAvoidance)
		a.until = now.Add(a.length)
	}
}

// reviewAvoidances ends those that have run out, and returns one that waits for its probe, or nil.
func (c *machine) reviewAvoidances(now time.Time, m *member) (unproven *avoidance) {
	m.avoidances = slices.DeleteFunc(m.avoidances, func(a *avoidance) bool {
		return a.ended && a.open == 0 && now.Sub(a.until) > 2*a.length
	})
	for _, a := range m.avoidances {
		switch {
		case a.ended || a.open > 0 || !c.reached(now, a.until):
		case a.shape.Class.Writes() && a.shape.Method.Has(rpc.Paddable):
			unproven = a
		default:
			a.ended = true
		}
	}
	return unproven
}

func (*machine) paddedDone(now time.Time, m *member, r report) {
	m.padded.finish(now, r.answer)
	if a := m.avoidanceFor(r.shape); a != nil && r.answer == success {
		a.ended, a.until = true, now
	}
}

// avoided lists the shapes that are to go elsewhere.
func (m *member) avoided() (shapes []rpc.Shape) {
	for _, a := range m.avoidances {
		if !a.ended && !m.Proxy {
			shapes = append(shapes, a.shape)
		}
	}
	return shapes
}
