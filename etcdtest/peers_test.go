package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// silence is how long a call must hang to count as cut off.
const silence = 300 * time.Millisecond

func put(ctx context.Context, m *Member, key string) error {
	_, err := pb.NewKVClient(m.conn).Put(ctx, &pb.PutRequest{Key: []byte(key)})
	return err
}

// holds returns nil if the member's own copy has the key.
func holds(ctx context.Context, m *Member, key string) error {
	resp, err := pb.NewKVClient(m.conn).Range(ctx, &pb.RangeRequest{Key: []byte(key), Serializable: true})
	if err == nil && resp.Count == 0 {
		return fmt.Errorf("%s lacks %q", m, key)
	}
	return err
}

func TestPeerCutsFollowTheDirectionOfMessages(t *testing.T) {
	t.Parallel()
	c := New(t, Config{})
	for _, tc := range []struct {
		name          string
		cut           func(follower, leader *Member)
		hears, speaks bool
	}{
		{"isolated", func(f, _ *Member) { f.Isolate() }, false, false},
		{"deaf", func(f, _ *Member) { f.IsolateInbound() }, false, true},
		{"mute", func(f, _ *Member) { f.IsolateOutbound() }, true, false},
		{"bridged", func(f, l *Member) { c.Partition([]*Member{f}, []*Member{l}) }, false, false},
	} {
		t.Run(tc.name, func(t *testing.T) {
			ctx := t.Context()
			leader, follower := roles(t, c)
			lease, err := pb.NewLeaseClient(leader.conn).LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: 60})
			must(t, err)
			forwardLeaseCall := func(ctx context.Context) error {
				_, err := pb.NewLeaseClient(follower.conn).LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: lease.ID})
				return err
			}
			eventually(t, "leave a kept-alive connection", forwardLeaseCall)

			tc.cut(follower, leader)
			down, up := tc.name+"/down", tc.name+"/up"
			must(t, put(ctx, leader, down))
			_ = put(within(t, silence), follower, up) // unanswered, but applied if it got out
			expect := func(want bool, m *Member, key string) {
				if want {
					eventually(t, "cross the open direction", func(ctx context.Context) error { return holds(ctx, m, key) })
				} else if holds(ctx, m, key) == nil {
					t.Errorf("%q crossed the cut to %s", key, m)
				}
			}
			expect(tc.hears, follower, down)
			expect(tc.speaks, leader, up)
			if forwardLeaseCall(within(t, silence)) == nil {
				t.Error("a forwarded lease call crossed the cut")
			}

			must(t, c.Heal(ctx))
			must(t, holds(ctx, follower, down))
		})
	}
}

func TestIsolationCutsNewConnections(t *testing.T) {
	t.Parallel()
	c, ctx := New(t, Config{}), t.Context()
	old, _ := roles(t, c)
	old.Isolate()
	must(t, old.Restart(ctx))
	leader, err := c.Leader(ctx)
	must(t, err)
	if leader == old {
		t.Fatal("an isolated member leads")
	}
	if _, err := old.inspect(within(t, silence)); err == nil {
		t.Error("an isolated member joined the quorum")
	}
	if err := c.WaitHealthy(within(t, silence)); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("WaitHealthy: %v, want a timeout", err)
	}
	must(t, c.Heal(ctx))
}
