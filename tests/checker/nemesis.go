package checker

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/internal/wait"
	"github.com/outrigger/outrigger/tests/round"
)

// Kinds of fault that a [Config] may name.
const (
	// LostReplies lets requests arrive, and not their replies.
	LostReplies = "lost replies"
	// Compaction removes history.
	Compaction = "compact"
	// Snapshot cuts a member off until its peers' logs have moved on, if those are short.
	Snapshot = "catch up by snapshot"
)

// nemesis injects one fault. Its members are shuffled, half the time with the leader first.
type nemesis struct {
	*run
	ctx     context.Context
	random  *rand.Rand
	members []*etcdtest.Member
}

func kinds() map[string]func(nemesis) error {
	return map[string]func(nemesis) error{
		"kill":      func(n nemesis) error { return n.minority((*etcdtest.Member).Kill) },
		"pause":     nemesis.pause,
		"isolate":   func(n nemesis) error { return n.minority(func(m *etcdtest.Member) error { m.Isolate(); return nil }) },
		"blackhole": func(n nemesis) error { return n.minority(func(m *etcdtest.Member) error { m.Blackhole(); return nil }) },
		"split": func(n nemesis) error {
			n.cluster.Partition(n.members[:len(n.members)/2], n.members[len(n.members)/2:])
			return n.hold(time.Second, 4*time.Second)
		},
		"bridge": func(n nemesis) error {
			n.cluster.Partition(n.members[:len(n.members)/2], n.members[len(n.members)/2+1:])
			return n.hold(time.Second, 4*time.Second)
		},
		"no quorum": func(n nemesis) error {
			for _, m := range n.members[:len(n.members)/2+1] {
				m.Isolate()
			}
			return n.hold(time.Second, 4*time.Second)
		},
		"replace a member": nemesis.replaceMember,
		Compaction:         nemesis.compact,
		Snapshot:           nemesis.fallBehind,
		LostReplies:        nemesis.loseReplies,
	}
}

func (r *run) injectFaults(ctx context.Context) (injected []string, err error) {
	random := rand.New(rand.NewPCG(r.cfg.Seed, 0))
	all := kinds()
	if r.cfg.Clock != "" {
		maps.Copy(all, clockKinds())
	}
	names := slices.Sorted(maps.Keys(all))
	if r.cfg.Only != "" {
		names = []string{r.cfg.Only}
	}
	for range r.cfg.Faults {
		n := nemesis{run: r, ctx: ctx, random: random, members: r.cluster.Members()}
		random.Shuffle(len(n.members), func(i, j int) { n.members[i], n.members[j] = n.members[j], n.members[i] })
		name := names[random.IntN(len(names))]
		inject := all[name]
		if random.IntN(2) == 0 {
			leader, err := r.cluster.Leader(ctx)
			if err != nil {
				return injected, err
			}
			i := slices.Index(n.members, leader)
			n.members[0], n.members[i] = leader, n.members[0]
			name += " (leader)"
		}
		injected = append(injected, name)
		script := round.Script{
			Before: func(context.Context, round.Record) error { return n.hold(200*time.Millisecond, 600*time.Millisecond) },
			Inject: func(context.Context, *etcdtest.Cluster) (*etcdtest.Member, error) { return nil, inject(n) },
		}
		if _, err := script.Play(ctx, r.cluster); err != nil {
			return injected, fmt.Errorf("injecting %s: %w", name, err)
		}
		if r.cfg.ResetProxy != nil {
			r.cfg.ResetProxy()
		}
	}
	return injected, nil
}

func (n nemesis) hold(shortest, longest time.Duration) error {
	return wait.For(n.ctx, shortest+n.random.N(longest-shortest))
}

// pause notes when its members are about to wake.
func (n nemesis) pause() error {
	defer func() { n.leasesUnsound.Store(new(time.Now())) }()
	return n.minority((*etcdtest.Member).Freeze)
}

func (n nemesis) minority(afflict func(*etcdtest.Member) error) error {
	for _, m := range n.members[:1+n.random.IntN(len(n.members)/2)] {
		if err := afflict(m); err != nil {
			return err
		}
	}
	return n.hold(500*time.Millisecond, 3*time.Second)
}

func (n nemesis) replaceMember() error {
	if _, err := n.cluster.AddMember(n.ctx, false); err != nil {
		return err
	}
	return errors.Join(n.hold(time.Second, 1500*time.Millisecond), n.cluster.RemoveMember(n.ctx, n.members[0]))
}

// fallBehind outlasts the time in which a client might give up on the member's calls.
func (n nemesis) fallBehind() error {
	m := n.members[0]
	before := m.Snapshots(n.ctx)
	m.Isolate()
	err := errors.Join(n.hold(4*time.Second, 5*time.Second), m.HealBySnapshot(), n.cluster.WaitHealthy(n.ctx))
	if m.Snapshots(n.ctx) > before {
		n.journal.count(func(r *Report) { r.Snapshots++ })
	}
	return err
}

// compact removes history while watches move and writes look for their lost replies.
func (n nemesis) compact() error {
	revision := n.revision.Load()
	n.members[0].DropReplies()
	if err := n.hold(10*time.Millisecond, 300*time.Millisecond); err != nil {
		return err
	}
	if n.random.IntN(2) == 0 {
		revision = n.revision.Load()
	}
	_, err := n.cluster.Admin().Compact(n.ctx, revision)
	n.members[0].ResetConnections()
	if errors.Is(err, rpctypes.ErrCompacted) {
		return nil
	}
	return err
}

func (n nemesis) loseReplies() error {
	for range 5 {
		for _, m := range n.members {
			m.DropReplies()
		}
		err := n.hold(10*time.Millisecond, 80*time.Millisecond)
		for _, m := range n.members {
			m.ResetConnections()
			err = errors.Join(err, m.Heal())
		}
		if err = errors.Join(err, n.hold(150*time.Millisecond, 300*time.Millisecond)); err != nil {
			return err
		}
	}
	return nil
}
