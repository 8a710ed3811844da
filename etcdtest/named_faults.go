package etcdtest

import (
	"context"
	"time"
)

// A Fault is a named way to break one member. [Cluster.Heal] undoes it.
type Fault struct {
	// Name is the role and the kind of fault, such as "follower-isolated".
	Name string
	// Description says the same in a few plain words.
	Description string
	// Leader tells whether it breaks the leader or a follower.
	Leader bool

	inject func(*Member, context.Context) error
}

// Inject picks a member that has the fault's role, and breaks it.
func (f Fault) Inject(ctx context.Context, c *Cluster) (broken *Member, err error) {
	pick := c.Follower
	if f.Leader {
		pick = c.Leader
	}
	if broken, err = pick(ctx); err != nil {
		return nil, err
	}
	return broken, f.inject(broken, ctx)
}

// Faults returns every fault of a follower, then every fault of the leader.
func Faults() []Fault {
	onProcess := func(act func(*Member) error) func(*Member, context.Context) error {
		return func(m *Member, _ context.Context) error { return act(m) }
	}
	onLink := func(act func(*Member)) func(*Member, context.Context) error {
		return func(m *Member, _ context.Context) error { act(m); return nil }
	}
	kinds := []struct {
		name, description string
		inject            func(*Member, context.Context) error
	}{
		{"killed", "killed (SIGKILL)", onProcess((*Member).Kill)},
		{"stopped", "shut down gracefully (SIGTERM)", (*Member).Stop},
		{"frozen", "frozen (SIGSTOP)", onProcess((*Member).Freeze)},
		{"stuttering", "frozen for 300 ms in every 350", onProcess(func(m *Member) error {
			return m.Stutter(300*time.Millisecond, 50*time.Millisecond)
		})},
		{"isolated", "cut off from its peers", onLink((*Member).Isolate)},
		{"deaf", "unable to hear its peers", onLink((*Member).IsolateInbound)},
		{"mute", "unheard by its peers", onLink((*Member).IsolateOutbound)},
		{"blackholed", "unreachable from clients only", onLink((*Member).Blackhole)},
		{"delayed", "500 ms away from clients, each way", onLink(func(m *Member) { m.Delay(500 * time.Millisecond) })},
	}
	var faults []Fault
	for _, role := range []string{"follower", "leader"} {
		for _, k := range kinds {
			faults = append(faults, Fault{
				Name:        role + "-" + k.name,
				Description: role + " " + k.description,
				Leader:      role == "leader",
				inject:      k.inject,
			})
		}
	}
	return faults
}
