package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// inspect returns the member's status, provided that it is part of a quorum.
// For a learner, which refuses the proof, knowing a leader is enough.
func (m *Member) inspect(ctx context.Context) (*pb.StatusResponse, error) {
	p, down := m.current()
	if down {
		return nil, fmt.Errorf("%s: %w", m, errNotRunning)
	}
	if !p.alive() {
		return nil, fmt.Errorf("%s: %w", m, p.exitError())
	}
	// The read goes first, so that a deposed leader has learnt of its successor.
	_, readErr := pb.NewKVClient(m.conn).Range(ctx, &pb.RangeRequest{Key: []byte("health"), CountOnly: true})
	status, err := pb.NewMaintenanceClient(m.conn).Status(ctx, &pb.StatusRequest{})
	switch {
	case readErr != nil && !status.GetIsLearner():
		return nil, fmt.Errorf("%s: %w", m, readErr)
	case err != nil:
		return nil, fmt.Errorf("%s: %w", m, err)
	case status.Leader == 0:
		return nil, fmt.Errorf("%s has no leader", m)
	}
	m.id.Store(status.Header.MemberId)
	return status, nil
}

// WaitHealthy waits until all members serve linearizable reads and agree on a
// leader among them. Members ended by Kill or Stop are left out.
func (c *Cluster) WaitHealthy(whole context.Context) error {
	return poll(whole, "wait for a healthy cluster", func(ctx context.Context) error {
		leaders, leaderAnswered := map[uint64]bool{}, false
		var errs []error
		for _, m := range c.Members() {
			p, down := m.current()
			if down {
				continue
			}
			if p.lostSnapshot() {
				return errors.Join(fmt.Errorf("%s is restarting", m), m.Restart(whole))
			}
			status, err := m.inspect(ctx)
			if err != nil {
				errs = append(errs, err) // a later member may have crashed, which matters more
				continue
			}
			leaders[status.Leader] = true
			leaderAnswered = leaderAnswered || status.Leader == m.ID()
		}
		if len(errs) == 0 && (len(leaders) != 1 || !leaderAnswered) {
			return errors.New("no agreement on a running leader")
		}
		return errors.Join(errs...)
	})
}

// Leader waits for a member that leads a quorum. A deposed leader that still
// names itself does not count.
func (c *Cluster) Leader(ctx context.Context) (*Member, error) { return c.find(ctx, true) }

// Follower waits for a voting member that follows a leader with a quorum.
func (c *Cluster) Follower(ctx context.Context) (*Member, error) { return c.find(ctx, false) }

// find asks all members at once, so that a silent one costs no time.
func (c *Cluster) find(ctx context.Context, leader bool) (*Member, error) {
	goal := "find a follower"
	if leader {
		goal = "find the leader"
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	members := c.Members()
	errs := make([]error, len(members))
	var searches sync.WaitGroup
	for i, m := range members {
		searches.Go(func() {
			errs[i] = poll(ctx, goal, func(ctx context.Context) error {
				status, err := m.inspect(ctx)
				if err == nil && (status.IsLearner || (status.Leader == m.ID()) != leader) {
					return fmt.Errorf("%s has another role", m)
				}
				return err
			})
			if errs[i] == nil {
				cancel()
			}
		})
	}
	searches.Wait()
	for i, err := range errs {
		if err == nil {
			return members[i], nil
		}
	}
	return nil, errors.Join(errs...)
}

// MoveLeader makes m the leader.
func (c *Cluster) MoveLeader(ctx context.Context, m *Member) error {
	return poll(ctx, "move the leader to "+m.Name, func(ctx context.Context) error {
		leader, err := c.Leader(ctx)
		if err != nil || leader == m {
			return err
		}
		if _, err := pb.NewMaintenanceClient(leader.conn).MoveLeader(ctx, &pb.MoveLeaderRequest{TargetID: m.ID()}); err != nil {
			return err
		}
		return errors.New("transfer not yet confirmed")
	})
}
