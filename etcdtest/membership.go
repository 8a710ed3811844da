package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// AddMember adds a voter or a learner, starts it, and waits until it is healthy.
func (c *Cluster) AddMember(ctx context.Context, learner bool) (*Member, error) {
	m, err := c.newMember()
	if err != nil {
		return nil, fmt.Errorf("add a member: %w", err)
	}
	err = c.reconfigure(ctx, "add "+m.Name, rpctypes.ErrPeerURLExist, func(ctx context.Context, leader pb.ClusterClient) error {
		_, err := leader.MemberAdd(ctx, &pb.MemberAddRequest{PeerURLs: []string{m.peerURL()}, IsLearner: learner})
		return err
	})
	if err != nil {
		return nil, err
	}
	c.setMembers(func(members []*Member) []*Member { return append(members, m) })
	// etcd exits if the peer that it happens to ask has not yet applied the addition.
	for try := 1; ; try++ {
		if err = m.Restart(ctx); err == nil {
			err = poll(ctx, "add "+m.Name, func(ctx context.Context) error {
				_, err := m.inspect(ctx)
				return err
			})
		}
		if err == nil {
			return m, nil
		}
		if try == 3 || !errors.Is(err, errExited) {
			return nil, err
		}
	}
}

// Promote makes a learner a voter, once it has caught up.
func (c *Cluster) Promote(ctx context.Context, m *Member) error {
	err := c.reconfigure(ctx, "promote "+m.Name, rpctypes.ErrMemberNotLearner, func(ctx context.Context, leader pb.ClusterClient) error {
		_, err := leader.MemberPromote(ctx, &pb.MemberPromoteRequest{ID: m.ID()})
		return err
	})
	if err != nil {
		return err
	}
	return poll(ctx, "promote "+m.Name, func(ctx context.Context) error {
		status, err := m.inspect(ctx)
		if status.GetIsLearner() {
			return errors.New("still a learner")
		}
		return err
	})
}

// RemoveMember removes m from the cluster and ends it for good.
func (c *Cluster) RemoveMember(ctx context.Context, m *Member) error {
	err := c.reconfigure(ctx, "remove "+m.Name, rpctypes.ErrMemberNotFound, func(ctx context.Context, leader pb.ClusterClient) error {
		_, err := leader.MemberRemove(ctx, &pb.MemberRemoveRequest{ID: m.ID()})
		return err
	})
	if err != nil {
		return err
	}
	m.remove()
	c.setMembers(func(members []*Member) []*Member {
		return slices.DeleteFunc(members, func(other *Member) bool { return other == m })
	})
	return nil
}

// reconfigure repeats a change on the leader until it succeeds, or until etcd
// answers with alreadyDone, which means that an earlier try did.
func (c *Cluster) reconfigure(ctx context.Context, goal string, alreadyDone error, change func(context.Context, pb.ClusterClient) error) error {
	return poll(ctx, goal, func(ctx context.Context) error {
		leader, err := c.Leader(ctx)
		if err != nil {
			return err
		}
		if err := change(ctx, pb.NewClusterClient(leader.conn)); !errors.Is(rpctypes.Error(err), alreadyDone) {
			return err
		}
		return nil
	})
}

func (c *Cluster) setMembers(edit func([]*Member) []*Member) {
	c.mu.Lock()
	c.members = edit(c.members)
	c.mu.Unlock()
	c.admin.SetEndpoints(c.directEndpoints()...)
}
