package tests

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
)

func TestOneEndpointIsRedialedUntilAHealthyMemberAnswers(t *testing.T) {
	t.Parallel()
	fronts := map[string]func(*testing.T, *etcdtest.Cluster) string{
		"load balancer": func(t *testing.T, c *etcdtest.Cluster) string {
			l := must(net.Listen("tcp", "127.0.0.1:0"))
			forward(t, l, hostPorts(c.Members()...)...)
			return l.Addr().String()
		},
		"gateway": func(t *testing.T, c *etcdtest.Cluster) string { return must(c.StartGateway(t.Context())) },
	}
	for name, front := range fronts {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, etcdtest.Config{})
			cli := connect(t, clientv3.Config{Endpoints: []string{front(t, c)}})
			watch, _ := watchOn(t.Context(), t, c, cli, "k")
			keepReading(t, cli)
			for _, fault := range []string{"isolated", "frozen", "wiped"} {
				victim := memberOf(t, c, must(cli.Get(bounded(t), "k")).Header.MemberId)
				demote(t, c, victim)
				start := time.Now()
				switch fault {
				case "isolated":
					victim.Isolate()
				case "frozen":
					require.NoError(t, victim.Freeze())
				default:
					require.NoError(t, victim.Wipe(t.Context()))
				}
				eventually(t, "another member answers", func() bool { return must(cli.Get(bounded(t), "k")).Header.MemberId != victim.ID() })
				t.Log("left the", fault, "member after", time.Since(start))
				expectEvents(t, watch, write(t, cli, "k", 3)...)
				if fault != "wiped" {
					require.NoError(t, c.Heal(t.Context()))
				}
			}
		})
	}
}

func TestGRPCProxyRaisesNoFalseAlarm(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cfg, logs := loggedConfig(c)
	cfg.Endpoints = []string{must(c.StartGRPCProxy(t.Context()))}
	cli := connect(t, cfg)
	var watches []clientv3.WatchChan
	for range 2 {
		watch := cli.Watch(t.Context(), "k", clientv3.WithCreatedNotify())
		require.True(t, nextReply(t, watch).Created)
		watches = append(watches, watch)
	}
	for _, idle := range []time.Duration{0, 6 * time.Second} { // longer than any timer of a quiet watch
		time.Sleep(idle)
		revisions := write(t, cli, "k", 5)
		for _, watch := range watches {
			expectEvents(t, watch, revisions...)
		}
	}
	eventually(t, "the proxy is healthy", func() bool { return client.Health(cli).Members[0].State == health.Healthy })
	proxy := client.Health(cli).Members[0]
	assert.True(t, proxy.Proxy)
	assert.Zero(t, proxy.Redials)
	assert.Zero(t, proxy.Faults)
	assert.Empty(t, logs.All())
}
