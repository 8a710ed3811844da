package client_test

import (
	"context"
	"slices"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/fake"
)

type policyFunc func(balancer.Call, []balancer.Candidate) int

func (f policyFunc) Pick(call balancer.Call, fit []balancer.Candidate) int { return f(call, fit) }

func underEachPolicy(t *testing.T, test func(*rig)) {
	for name, policy := range map[string]balancer.Policy{
		"default": balancer.Default(), "round robin": balancer.RoundRobin(), "leader only": balancer.LeaderOnly(),
		"least latency": balancer.LeastLatency(), "pinned": balancer.Pinned(),
		"user's":       policyFunc(func(_ balancer.Call, fit []balancer.Candidate) int { return len(fit) - 1 }),
		"out of range": policyFunc(func(balancer.Call, []balancer.Candidate) int { return -7 }),
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.connect(client.WithPolicy(policy))
				time.Sleep(time.Second)
				test(r)
			})
		})
	}
}

// busiest returns the member that has had the most calls of a method.
func (r *rig) busiest(method string) *fake.Member {
	return slices.MaxFunc(r.cluster.Members, func(a, b *fake.Member) int { return a.Calls(method) - b.Calls(method) })
}

// strike gives m a fault and, if it led, has another member lead.
func (r *rig) strike(m *fake.Member, fault fake.Fault) {
	led := m.Leader() == m.ID
	if m.SetFaults(fault); led {
		r.cluster.Elect(r.cluster.Members[(slices.Index(r.cluster.Members, m)+1)%len(r.cluster.Members)])
	}
}

func TestEveryPolicyHedgesAndAvoidsASickMember(t *testing.T) {
	for name, fault := range map[string]fake.Fault{"frozen": fake.Blackholed, "down": fake.Down, "isolated": fake.Isolated} {
		t.Run(name, func(t *testing.T) {
			underEachPolicy(t, func(r *rig) {
				r.read(time.Second)
				victim := r.busiest(get)
				r.strike(victim, fault)
				slowest := r.read(2 * time.Second)
				r.expect(slowest <= 150*time.Millisecond, "the slowest Get took %v", slowest)
				before := victim.Calls(get, put)
				slowest = r.read(3 * time.Second)
				for range 6 {
					_, err := r.cli.Put(r.within(time.Second), "k", "v")
					r.must(err)
				}
				r.expect(slowest == 0 && victim.Calls(get, put) == before, "it is still used; a Get took %v", slowest)
			})
		})
	}
}

func TestEveryPolicySendsAWriteInDoubtOnce(t *testing.T) {
	underEachPolicy(t, func(r *rig) {
		r.cluster.SetHook(on(put, func(_ context.Context, c fake.Call) (any, error) {
			defer c.Member.SetFaults(fake.Blackholed)
			return c.Serve()
		}))
		ctx := r.within(10 * time.Second)
		_, err := r.cli.Put(ctx, "k", "v")
		r.expect(ctx.Err() == nil && retry.OutcomeOf(err) == retry.Unknown, "%v: %v", retry.OutcomeOf(err), err)
		r.expect(r.cluster.Calls(put) == 1 && r.cluster.Store.Version("k") == 1, "sent %d times", r.cluster.Calls(put))
	})
}

func TestEveryPolicyHoldsWritesWithoutALeader(t *testing.T) {
	underEachPolicy(t, func(r *rig) {
		r.cluster.Elect(nil)
		_, err := r.cli.Get(r.within(time.Second), "k")
		r.expect(err == context.DeadlineExceeded, "a read gave %v", err)
		time.AfterFunc(time.Second, func() {
			r.expect(r.cluster.Calls(put) == 0, "the write went out")
			r.cluster.Elect(r.other)
		})
		_, err = r.cli.Put(r.within(2*time.Second), "k", "v")
		r.must(err)
		r.expect(r.cluster.Calls(put) == 1, "sent %d times", r.cluster.Calls(put))
	})
}

func TestWherePoliciesSendCalls(t *testing.T) {
	for name, want := range map[string]struct {
		policy     balancer.Policy
		gets, puts [3]int
	}{
		"default":       {balancer.Default(), [3]int{100, 100, 100}, [3]int{300, 0, 0}},
		"round robin":   {balancer.RoundRobin(), [3]int{100, 100, 100}, [3]int{100, 100, 100}},
		"leader only":   {balancer.LeaderOnly(), [3]int{300, 0, 0}, [3]int{300, 0, 0}},
		"least latency": {balancer.LeastLatency(), [3]int{0, 0, 297}, [3]int{300, 0, 0}},
		"user's": {policyFunc(func(_ balancer.Call, fit []balancer.Candidate) int {
			return slices.IndexFunc(fit, func(c balancer.Candidate) bool { return c.Endpoint == "b:2379" && c.ID == 0xb })
		}), [3]int{0, 300, 0}, [3]int{0, 300, 0}},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.leader.SetDelay(10 * time.Millisecond)
				r.follower.SetDelay(10 * time.Millisecond)
				r.connect(client.WithPolicy(want.policy))
				for range 300 {
					for _, op := range []clientv3.Op{clientv3.OpGet("k"), clientv3.OpPut("k", "v")} {
						_, err := r.cli.Do(r.Context(), op)
						r.must(err)
					}
				}
				for i, m := range r.cluster.Members {
					r.expect(m.Calls(get) >= want.gets[i] && m.Calls(put) == want.puts[i], "%s had %d Gets and %d Puts", m.Name, m.Calls(get), m.Calls(put))
				}
			})
		})
	}
}

// pinnedTo returns the member of the only open connection.
func (r *rig) pinnedTo() *fake.Member {
	r.Helper()
	var held []*fake.Member
	for _, m := range r.cluster.Members {
		held = append(held, slices.Repeat([]*fake.Member{m}, m.OpenConns())...)
	}
	if len(held) != 1 {
		r.Fatalf("%d connections are open: %v", len(held), client.Health(r.cli))
	}
	return held[0]
}

func TestPinnedSettlesFailsOverAndSettlesAgain(t *testing.T) {
	for name, fault := range map[string]fake.Fault{"frozen": fake.Blackholed, "down": fake.Down, "isolated": fake.Isolated} {
		t.Run(name, func(t *testing.T) {
			simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) {
				r.open(client.WithPolicy(balancer.Pinned()))
				watch := r.watchByStub(r.cli.ActiveConnection())
				r.read(3 * time.Second)
				for range 3 {
					pinned := r.pinnedTo()
					r.strike(pinned, fault)
					r.read(10 * time.Second)
					next := r.pinnedTo()
					r.expect(next != pinned && next.Watches() == 1, "pinned to %s, with %d watches", next.Name, next.Watches())
					resp, err := r.cli.Put(r.within(time.Second), "k", "v")
					r.must(err)
					got, err := watch.Recv()
					r.must(err)
					r.expect(len(got.Events) == 1 && got.Events[0].Kv.ModRevision == resp.Header.Revision, "the watch gave %v", got)

					dials := len(pinned.Dials())
					pinned.SetFaults(fake.None)
					r.read(10 * time.Second)
					r.expect(r.pinnedTo() == next && len(pinned.Dials()) == dials, "it went back to %s", pinned.Name)
				}
			})
		})
	}
}

func TestPinnedClientsSpreadOverTheMembers(t *testing.T) {
	simulate(t, func(r *rig) {
		r.follower.SetDelay(2 * time.Millisecond)
		r.other.SetDelay(4 * time.Millisecond)
		for range 9 {
			r.connect(client.WithPolicy(balancer.Pinned()))
		}
		time.Sleep(time.Second)
		for _, m := range r.cluster.Members {
			r.expect(m.OpenConns() == 3, "%s holds %d of 9 clients", m.Name, m.OpenConns())
		}
	})
}

func TestPinnedLeaksNoConnectionWhenDoubtsRecur(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect(client.WithPolicy(balancer.Pinned()))
		time.Sleep(time.Second)
		pinned := r.pinnedTo()
		r.cluster.SetFaults(fake.Blackholed)
		for range 3 {
			pinned.SetFaults(fake.Blackholed)
			time.AfterFunc(300*time.Millisecond, func() { pinned.SetFaults(fake.None) })
			r.read(500 * time.Millisecond)
		}
		r.cluster.SetFaults(fake.None)
		r.read(10 * time.Second)
		r.expect(r.pinnedTo() == pinned, "the pin moved")
	})
}

func TestPinnedFollowsTheEndpointList(t *testing.T) {
	simulate(t, func(r *rig) {
		r.cfg.Endpoints = []string{r.follower.Endpoint}
		r.connect(client.WithPolicy(balancer.Pinned()))
		time.Sleep(time.Second)
		r.other.SetFaults(fake.Down)
		r.cli.SetEndpoints(r.follower.Endpoint, r.other.Endpoint)
		r.read(2 * time.Second)
		dials := len(r.other.Dials())
		r.read(5 * time.Second)
		r.expect(len(r.other.Dials()) == dials, "it keeps dialing an endpoint that it does not need")

		r.other.SetFaults(fake.None)
		r.cli.SetEndpoints(r.other.Endpoint)
		r.read(2 * time.Second)
		r.expect(r.pinnedTo() == r.other, "it keeps a removed endpoint")
	})
}
