package etcdtest

import (
	"context"
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

func TestKillingEveryMemberLosesNothing(t *testing.T) {
	t.Parallel()
	c, ctx := New(t, Config{}), t.Context()
	for range 20 {
		_, err := c.Admin().Put(ctx, "k", "v")
		must(t, err)
	}
	for _, m := range c.Members() {
		must(t, m.Kill())
		if _, err := net.Dial("tcp", m.clientRelayPort.addr()); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("dialling dead %s: %v, want a refusal", m, err)
		}
	}
	must(t, c.Heal(ctx))
	resp, err := connect(t, clientv3.Config{Endpoints: c.Endpoints()}).Get(ctx, "k")
	must(t, err)
	if len(resp.Kvs) != 1 || resp.Kvs[0].Version != 20 {
		t.Errorf("got %v, want version 20", resp.Kvs)
	}
}

func TestProcessFaults(t *testing.T) {
	t.Parallel()
	c, ctx := New(t, Config{}), t.Context()
	_, m := roles(t, c)
	must(t, c.MoveLeader(ctx, m))
	leader, follower := roles(t, c)
	if leader != m {
		t.Fatalf("leader is %s, want %s", leader, m)
	}

	must(t, follower.Freeze())
	if _, err := follower.inspect(within(t, 100*time.Millisecond)); err == nil {
		t.Error("a frozen member answered")
	}
	must(t, follower.Stutter(50*time.Millisecond, 50*time.Millisecond))
	eventually(t, "answer between stops", func(ctx context.Context) error { _, err := follower.inspect(ctx); return err })
	must(t, follower.Thaw())

	must(t, leader.Stop(ctx))
	if next, _ := roles(t, c); next == leader {
		t.Error("a stopped member leads")
	}
	if leader.Freeze() == nil {
		t.Error("froze a stopped member")
	}
	must(t, c.Heal(ctx))
}

func TestTLSAuthAndMembership(t *testing.T) {
	t.Parallel()
	c, ctx := New(t, Config{Size: 1, ClientCertAuth: true}), t.Context()
	first := c.Members()[0]
	must(t, c.EnableAuth(ctx))
	must(t, c.AddUser(ctx, "app", "secret", "app/"))
	must(t, c.AddUser(ctx, "nobody", "secret", ""))
	for user, want := range map[string]error{"app": nil, "nobody": rpctypes.ErrPermissionDenied} {
		cli := connect(t, clientv3.Config{Endpoints: c.Endpoints(), TLS: c.ClientTLS(), Username: user, Password: "secret"})
		if _, err := cli.Get(ctx, "app/k"); !errors.Is(err, want) {
			t.Errorf("Get as %s: %v, want %v", user, err, want)
		}
	}

	second, err := c.AddMember(ctx, true)
	must(t, err)
	must(t, c.Promote(ctx, second))
	must(t, c.MoveLeader(ctx, second))
	must(t, c.RemoveMember(ctx, first))
	// etcd 3.4 records that the removal committed only with the next write.
	must(t, put(ctx, second, "k"))
	must(t, second.Restart(ctx)) // forgets root's token
	must(t, c.WaitHealthy(ctx))
	_, err = c.Admin().Put(ctx, "k", "v")
	must(t, err)
	list, err := c.Admin().MemberList(ctx)
	must(t, err)
	if got := list.Members; len(got) != 1 || got[0].ID != second.ID() || got[0].ClientURLs[0] != second.Endpoint() {
		t.Errorf("members: %v, want only %s", got, second)
	}
}

func TestAdminLogsInOnceAuthIsOn(t *testing.T) {
	t.Parallel()
	c := New(t, Config{Size: 1, TLS: true})
	admin := c.Admin()
	must(t, c.EnableAuth(t.Context()))
	_, err := admin.Put(t.Context(), "k", "v")
	must(t, err)
}

func TestProxiesAndMetrics(t *testing.T) {
	t.Parallel()
	c, ctx := New(t, Config{Size: 1}), t.Context()
	for _, startProxy := range []func(context.Context, ...string) (string, error){c.StartGateway, c.StartGRPCProxy} {
		endpoint, err := startProxy(ctx)
		must(t, err)
		_, err = connect(t, clientv3.Config{Endpoints: []string{endpoint}}).Put(within(t, 10*time.Second), "k", "v")
		must(t, err)
	}
	m := c.Members()[0]
	if puts, err := m.Metric(ctx, "grpc_server_started_total", "grpc_method=Put"); puts != 2 || err != nil {
		t.Errorf("counted %v puts (%v), want 2", puts, err)
	}
	if _, err := m.Metric(ctx, "grpc_server_started"); err == nil {
		t.Error("an unknown metric gave no error")
	}
}

func TestFirstElectionNeedsNoTimeout(t *testing.T) {
	t.Parallel()
	// Left to themselves, these members would first campaign after 50 s.
	for _, size := range []int{1, 3} {
		c, err := Start(within(t, 40*time.Second), Config{Size: size, Flags: []string{"--election-timeout=50000"}})
		must(t, err)
		must(t, c.Close())
	}
}

func TestClusterThatLacksSomethingSaysSo(t *testing.T) {
	t.Parallel()
	c := New(t, Config{Size: 1})
	mustName(t, c.RotateCA(), "no TLS")
	_, err := c.StartCallProxy()
	mustName(t, err, "no member")
}
