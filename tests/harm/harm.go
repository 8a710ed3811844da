// Package harm gives Outrigger and clientv3 the same work on a healthy cluster, and counts
// what it costs each. A client runs in a process of its own, which can be paused and whose
// CPU time is its own.
package harm

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/internal/wait"
)

// Servers is what a cluster has to be started with.
type Servers struct {
	Members   int
	TLS, Auth bool
	// MaxStreams, if set, is the members' --max-concurrent-streams.
	MaxStreams int
}

const user, password = "app", "password"

// Start starts such a cluster.
func (s Servers) Start(ctx context.Context) (*etcdtest.Cluster, error) {
	cfg := etcdtest.Config{Size: s.Members, TLS: s.TLS}
	if s.MaxStreams > 0 {
		cfg.Flags = []string{fmt.Sprint("--max-concurrent-streams=", s.MaxStreams)}
	}
	c, err := etcdtest.Start(ctx, cfg)
	if err == nil && s.Auth {
		if err = errors.Join(c.AddUser(ctx, user, password, "app/"), c.EnableAuth(ctx)); err != nil {
			c.Close()
		}
	}
	return c, err
}

// Setup is a healthy cluster as a client meets it, and the client's work.
type Setup struct {
	Servers
	Work
	// OneFollower gives the client one follower's endpoint, in place of all.
	OneFollower bool
	// DeadEndpoints are further ones that refuse connections.
	DeadEndpoints int
	// RoundTrip is between the client and each member, and PeerRoundTrip between members.
	RoundTrip, PeerRoundTrip time.Duration
	// Bandwidth, if set, is that of each member's client link in bit/s, and Queue its bytes waiting.
	Bandwidth, Queue int
	// At, from the client's start, its process stops for Pause, and its network for Outage.
	At, Pause, Outage time.Duration
}

// Result is what the work cost one client.
type Result struct {
	Failed int
	// Error is that of one failed call.
	Error             string `json:",omitempty"`
	Took, CPU         time.Duration
	BytesSent         int64
	Dials             int
	Hedges, Ejections int
}

// Compare runs the work through clientv3, and then through Outrigger.
func Compare(ctx context.Context, c *etcdtest.Cluster, s Setup) (stock, ours Result, err error) {
	j := job{Work: s.Work, Endpoints: c.Endpoints(), Prefix: "app/" + rand.Text()[:6] + "/"}
	if j.FirstRevision, err = s.fill(ctx, c, j.Prefix+"list/"); err != nil {
		return stock, ours, err
	}
	if s.OneFollower {
		follower, err := c.Follower(ctx)
		if err != nil {
			return stock, ours, err
		}
		j.Endpoints = []string{follower.Endpoint()}
	}
	for i := range s.DeadEndpoints {
		j.Endpoints = append(j.Endpoints, fmt.Sprintf("http://127.0.%d.%d:1", 1+i/250, 1+i%250))
	}
	if s.TLS {
		_, _, j.CAFile = c.ClientFiles()
	}
	if s.Auth {
		j.Username, j.Password = user, password
	}
	if stock, err = s.run(ctx, c, j); err == nil {
		j.Outrigger = true
		ours, err = s.run(ctx, c, j)
	}
	return stock, ours, errors.Join(err, forget(ctx, c, j.Prefix))
}

func (s Setup) fill(ctx context.Context, c *etcdtest.Cluster, list string) (firstRevision int64, err error) {
	for i := range max(s.ListKeys, 1) {
		resp, err := c.Admin().Put(ctx, fmt.Sprint(list, i), strings.Repeat("v", s.ValueSize))
		if err != nil {
			return 0, err
		}
		firstRevision = cmp.Or(firstRevision, resp.Header.GetRevision())
	}
	return firstRevision, nil
}

func forget(ctx context.Context, c *etcdtest.Cluster, prefix string) error {
	resp, err := c.Admin().Delete(ctx, prefix, clientv3.WithPrefix())
	if err == nil {
		_, err = c.Admin().Compact(ctx, resp.Header.GetRevision(), clientv3.WithCompactPhysical())
	}
	return err
}

func (s Setup) run(ctx context.Context, c *etcdtest.Cluster, j job) (r Result, err error) {
	if err := c.Heal(ctx); err != nil {
		return r, err
	}
	members := c.Members()
	for i, m := range members {
		m.Delay(s.RoundTrip / 2)
		m.LimitBandwidth(s.Bandwidth, s.Queue)
		for _, peer := range members[:i] {
			m.DelayPeer(peer, s.PeerRoundTrip/2)
		}
	}
	sent, dials := traffic(members)
	if r, err = s.runProcess(ctx, members, j); err != nil {
		return r, err
	}
	r.BytesSent, r.Dials = traffic(members)
	r.BytesSent, r.Dials = r.BytesSent-sent, r.Dials-dials
	return r, c.Heal(ctx)
}

func traffic(members []*etcdtest.Member) (sent int64, dials int) {
	for _, m := range members {
		_, total := m.Connections()
		sent, dials = sent+m.BytesSent(), dials+total
	}
	return sent, dials
}

func (s Setup) runProcess(ctx context.Context, members []*etcdtest.Member, j job) (r Result, err error) {
	self, err := os.Executable()
	if err != nil {
		return r, err
	}
	text, err := json.Marshal(j)
	if err != nil {
		return r, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	cmd := exec.CommandContext(ctx, self)
	cmd.Env, cmd.Stderr = slices.Concat(os.Environ(), []string{jobEnv + "=" + string(text)}), os.Stderr
	pipe, err := cmd.StdoutPipe()
	if err != nil {
		return r, err
	}
	if err := cmd.Start(); err != nil {
		return r, err
	}
	out := bufio.NewReader(pipe)
	if _, err = out.ReadString('\n'); err == nil {
		s.interrupt(ctx, cmd.Process, members)
		err = json.NewDecoder(out).Decode(&r)
	}
	if err := errors.Join(err, cmd.Wait()); err != nil {
		return r, fmt.Errorf("the client's process: %w", err)
	}
	r.CPU = cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
	return r, nil
}

func (s Setup) interrupt(ctx context.Context, client *os.Process, members []*etcdtest.Member) {
	if s.Pause+s.Outage == 0 || wait.For(ctx, s.At) != nil {
		return
	}
	if s.Pause > 0 && client.Signal(syscall.SIGSTOP) == nil {
		_ = wait.For(ctx, s.Pause)
		_ = client.Signal(syscall.SIGCONT)
	}
	if s.Outage > 0 {
		for _, m := range members {
			m.Blackhole()
		}
		_ = wait.For(ctx, s.Outage)
		for _, m := range members {
			_ = m.Heal() // only a thaw can fail, and none is frozen
		}
	}
}
