package health

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/outrigger/outrigger/internal/timing"
)

// TestScenarios plays the scripts in testdata, which are the specification of the
// rules. Each paragraph starts with members a, b and c, of which a leads.
func TestScenarios(t *testing.T) {
	files, err := filepath.Glob("testdata/*.txt")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	for _, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		for script := range strings.SplitSeq(strings.TrimSpace(string(text)), "\n\n") {
			lines := strings.Split(script, "\n")
			t.Run(strings.TrimPrefix(lines[0], "# "), func(t *testing.T) {
				s := newSim("a", "b", "c")
				for _, line := range lines[1:] {
					s.play(t, line)
				}
			})
		}
	}
}

func (s *sim) play(t *testing.T, line string) {
	verb, rest, _ := strings.Cut(line, " ")
	args := strings.Fields(rest)
	duration := func() time.Duration {
		d, err := time.ParseDuration(args[len(args)-1])
		require.NoError(t, err, line)
		return d
	}
	switch verb {
	case "wait":
		s.run(duration())
	case "reads-every":
		s.callEvery = duration()
	case "writes-every":
		s.writeEvery = duration()
	case "own-load":
		s.machine.queueing = duration()
	case "download-for":
		for _, name := range args[:len(args)-1] {
			s.node(name).busyUntil = s.now.Add(duration())
		}
	case "round-trip":
		for _, name := range args[:len(args)-1] {
			s.node(name).roundTrip = duration()
		}
	case "stream":
		for _, name := range args {
			s.node(name).streams, s.node(name).carried = 1, s.now
		}
	case "elect":
		s.elect(s.node(rest))
	case "expect":
		for _, want := range args {
			require.Contains(t, s.facts(), want, "%s\n%v", line, s.machine.snapshot())
		}
	case "expect-probes-at-most":
		limit, err := strconv.Atoi(rest)
		require.NoError(t, err)
		require.LessOrEqual(t, s.probes, limit, line)
	case "reset-probes":
		s.probes = 0
	default:
		for _, name := range args {
			require.True(t, s.node(name).apply(verb), "unknown command %q", line)
		}
	}
}

func (n *node) apply(verb string) bool {
	switch verb {
	case "kill":
		n.down = true
	case "freeze":
		n.frozen = true
	case "blackhole":
		n.blackholed = true
	case "hang-reads":
		n.readsHang = true
	case "use-up-streams":
		n.full = true
	case "isolate":
		n.isolated = true
	case "defragment":
		n.defragmenting = true
	case "learner":
		n.learner = true
	case "deny-status":
		n.statusDenied = true
	case "other-cluster":
		n.cluster = 2
	case "wipe":
		n.cluster, n.wiped = 2, true
	case "own-cluster":
		n.cluster = 1
	case "advertised":
		n.advertised = true
	case "forget": // the endpoint is replaced by a new one
		*n.member = member{Endpoint: n.name}
	case "heal":
		n.down, n.frozen, n.isolated, n.defragmenting, n.learner, n.roundTrip = false, false, false, false, false, time.Millisecond
		n.blackholed, n.readsHang = false, false
	default:
		return false
	}
	return true
}

func (s *sim) facts() []string {
	snap := s.machine.snapshot()
	facts := []string{
		"quorum=" + strings.ReplaceAll(snap.Quorum.String(), " ", "-"), "writer=" + snap.Writer,
		fmt.Sprint("term=", snap.Term), fmt.Sprint("cluster=", snap.ClusterID),
		fmt.Sprint("leaderless=", snap.Leaderless), fmt.Sprint("ejections=", s.ejections), fmt.Sprint("spares=", s.spares),
	}
	for _, m := range snap.Members {
		facts = append(facts, m.Endpoint+"="+m.State.String(), fmt.Sprint(m.Endpoint, "-redials=", m.Redials))
	}
	return facts
}

func TestRandomFaultsKeepTheInvariants(t *testing.T) {
	for seed := range uint64(150) {
		random := rand.New(rand.NewPCG(seed, 0))
		s := newSim([]string{"a", "b", "c", "d", "e"}[:3+2*random.IntN(2)]...)
		s.callEvery = time.Duration(5+random.IntN(100)) * time.Millisecond
		for range 12 {
			n := s.nodes[random.IntN(len(s.nodes))]
			switch verb := []string{"kill", "freeze", "isolate", "defragment", "heal", "heal", "elect", "delay"}[random.IntN(8)]; verb {
			case "elect":
				s.elect(n)
			case "delay":
				n.roundTrip = time.Duration(random.IntN(900)) * time.Millisecond
			default:
				n.apply(verb)
			}
			for range random.IntN(2500) {
				s.step()
				s.checkInvariants(t, seed)
			}
		}
		for _, n := range s.nodes {
			n.apply("heal")
		}
		s.run(timing.MaxAvoidance + 3*time.Second)
		for _, n := range s.nodes {
			require.Equal(t, Healthy, n.State, "seed %d: %v", seed, s.machine.snapshot())
		}
		require.Equal(t, s.leader.member, s.machine.writer, "seed %d", seed)

		s.callEvery = 0
		s.run(time.Second)
		require.True(t, s.machine.wake.IsZero(), "seed %d: a quiet client books a wake-up", seed)
	}
}

func (s *sim) checkInvariants(t *testing.T, seed uint64) {
	c := s.machine
	var broken string
	switch {
	case s.ejected() == len(s.nodes):
		broken = "everyone is ejected"
	case (c.quorum == Proven) != (c.writer != nil):
		broken = "writes go exactly when quorum is proven"
	case c.writer != nil && c.writer.State != Healthy:
		broken = "the writer is not healthy"
	case c.term > s.term:
		broken = "took the term of a member without quorum"
	case slices.ContainsFunc(s.nodes, func(n *node) bool { return n.State == Healthy && !n.connected }):
		broken = "a member without a connection is healthy"
	default:
		return
	}
	t.Fatalf("seed %d: %s: %v", seed, broken, c.snapshot())
}
