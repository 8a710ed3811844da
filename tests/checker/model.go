package checker

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/anishathalye/porcupine"
)

const (
	groupKeys = 3
	// groupOps is how many operations a group of keys takes before the next is begun.
	// The cost of a check grows steeply with the writes whose outcome is unknown.
	groupOps = 120
)

// state is the values of a group's keys; "" is a key that does not exist.
type state [groupKeys]string

// mask says which of a group's keys take part in something.
type mask [groupKeys]bool

// input is any operation on a group: if the compared keys are as expected, write.
type input struct {
	name             string
	compares, writes mask
	expected, values state
}

// output is what the operation saw of the state before it.
type output struct {
	unknown, succeeded bool
	observes           mask
	seen               state
}

func step(before state, in input, out output) (bool, state) {
	holds, after := true, before
	for i := range before {
		holds = holds && (!in.compares[i] || before[i] == in.expected[i])
		if out.observes[i] && out.seen[i] != before[i] {
			return false, before
		}
		if in.writes[i] {
			after[i] = in.values[i]
		}
	}
	if !holds {
		after = before
	}
	return out.unknown || out.succeeded == holds, after
}

func model() porcupine.Model {
	return porcupine.Model{
		Init: func() any { return state{} },
		Step: func(s, in, out any) (bool, any) { return step(s.(state), in.(input), out.(output)) },
		DescribeOperation: func(in, out any) string {
			i, o := in.(input), out.(output)
			result := fmt.Sprintf("%t, saw %s", o.succeeded, describe(o.observes, o.seen))
			if o.unknown {
				result = "unknown"
			}
			return fmt.Sprintf("%s if %s then %s: %s", i.name, describe(i.compares, i.expected), describe(i.writes, i.values), result)
		},
	}
}

func describe(m mask, s state) string {
	var parts []string
	for i := range s {
		if m[i] {
			parts = append(parts, fmt.Sprintf("%d=%q", i, s[i]))
		}
	}
	return "{" + strings.Join(parts, " ") + "}"
}

// groups is a workload's history: a succession of small groups of keys, each checked alone.
type groups struct {
	*run
	name string

	mu      sync.Mutex
	started int
	history map[int][]porcupine.Operation
}

type group struct {
	number int
	prefix string
}

func (g group) key(i int) string { return fmt.Sprint(g.prefix, i) }

func (g group) keys(m mask) (keys []string) {
	for i := range m {
		if m[i] {
			keys = append(keys, g.key(i))
		}
	}
	return keys
}

func (h *groups) next() group {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.started++
	return group{h.started / groupOps, fmt.Sprintf("%s%s/%d/", h.prefix, h.name, h.started/groupOps)}
}

// record lets a write of unknown outcome take effect at any later time, or never.
func (h *groups) record(g group, w *worker, in input, out output, start, end int64) {
	if out.unknown {
		end = math.MaxInt64 / 2
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.history[g.number] = append(h.history[g.number], porcupine.Operation{ClientId: w.id, Input: in, Output: out, Call: start, Return: end})
}

func (h *groups) check() error {
	if len(h.history) == 0 {
		return fmt.Errorf("%w: %s", ErrNoProgress, h.name)
	}
	for number, operations := range h.history {
		result, info := porcupine.CheckOperationsVerbose(model(), operations, time.Minute)
		if result == porcupine.Ok {
			continue
		}
		page := filepath.Join(h.cfg.Dir, fmt.Sprintf("%s-%d.html", h.name, number))
		err := fmt.Errorf("%w: see %s", ErrNotLinearizable, page)
		if result == porcupine.Unknown {
			err = fmt.Errorf("the check of %s ran out of time", page)
		}
		return errors.Join(err, os.MkdirAll(h.cfg.Dir, 0o755), porcupine.VisualizePath(model(), info, page))
	}
	return nil
}
