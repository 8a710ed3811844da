package tests

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/tests/fakedns"
)

func hostPorts(members ...*etcdtest.Member) (addresses []string) {
	for _, m := range members {
		_, address, _ := strings.Cut(m.Endpoint(), "://")
		addresses = append(addresses, address)
	}
	return addresses
}

func portOf(m *etcdtest.Member) uint16 { return netip.MustParseAddrPort(hostPorts(m)[0]).Port() }

// awaitServers waits until the client lists as many endpoints as members, and exactly those serve its reads.
func awaitServers(t *testing.T, cli *clientv3.Client, members ...*etcdtest.Member) {
	t.Helper()
	eventually(t, fmt.Sprint("reads go to ", members), func() bool {
		served := servedBy(t, cli, 3*len(members))
		return len(client.Health(cli).Members) == len(members) && len(served) == len(members) &&
			!slices.ContainsFunc(members, func(m *etcdtest.Member) bool { return served[m.ID()] == 0 })
	})
}

// keepReading reads a key until stop is called or the test ends. Every read must find it.
func keepReading(t *testing.T, cli *clientv3.Client) (stop func()) {
	must(cli.Put(bounded(t), "steady", "v"))
	running, cancel := context.WithCancel(t.Context())
	var readers sync.WaitGroup
	for range 2 {
		readers.Go(func() {
			for ; running.Err() == nil; time.Sleep(5 * time.Millisecond) {
				ctx, done := context.WithTimeout(context.WithoutCancel(running), patience)
				resp, err := cli.Get(ctx, "steady")
				done()
				if !assert.NoError(t, err) || !assert.Len(t, resp.Kvs, 1) {
					return
				}
			}
		})
	}
	stop = func() {
		cancel()
		readers.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func TestOneNameLeadsToAllItsAddresses(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{Size: 4, TLS: true})
	members, port := c.Members(), "0"
	ips := []string{"127.0.0.2", "127.0.0.3", "127.0.0.4", "127.0.0.5"} // in no certificate
	for i, ip := range ips {
		l, err := net.Listen("tcp", net.JoinHostPort(ip, port))
		if err != nil {
			t.Skip("needs more loopback addresses:", err)
		}
		_, port, _ = net.SplitHostPort(l.Addr().String())
		forward(t, l, hostPorts(members[i])...)
	}
	dns := fakedns.Start(t)
	dns.SetHost(etcdtest.Domain, ips[:3]...)
	cli := open(t, clientv3.Config{Endpoints: []string{"https://" + etcdtest.Domain + ":" + port}, TLS: c.ClientTLS()}, client.WithDNS(dns.Resolver(), time.Second))
	keepReading(t, cli)
	awaitServers(t, cli, members[:3]...)

	dns.SetHost(etcdtest.Domain, ips[0], ips[1], ips[3])
	awaitServers(t, cli, members[0], members[1], members[3])

	dns.SetFailing(true)
	eventually(t, "a lookup fails", func() bool { return dns.Failures() > 0 })
	time.Sleep(1500 * time.Millisecond) // nothing is to happen
	awaitServers(t, cli, members[0], members[1], members[3])

	dns.SetFailing(false)
	dns.SetHost(etcdtest.Domain, ips...)
	awaitServers(t, cli, members...)
}

func TestSRVRecordsAreFollowedAndVerifiedAgainstTheDomain(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{TLS: true})
	members, dns := c.Members(), fakedns.Start(t)
	var records []net.SRV
	for _, m := range members {
		dns.SetHost(m.ServerName(), "127.0.0.1")
		records = append(records, net.SRV{Target: m.ServerName(), Port: portOf(m)})
	}
	discover := func(endpoint string) *clientv3.Client {
		return open(t, clientv3.Config{Endpoints: []string{endpoint}, TLS: c.ClientTLS()}, client.WithDNS(dns.Resolver(), time.Second))
	}
	const service = "_etcd-client-ssl._tcp."
	dns.SetSRV(service+etcdtest.Domain, records[:2]...)
	cli := discover("srv://" + etcdtest.Domain)
	awaitServers(t, cli, members[:2]...)
	moved := net.SRV{Target: records[1].Target, Port: records[2].Port}
	dns.SetSRV(service+etcdtest.Domain, records[0], moved)
	awaitServers(t, cli, members[0], members[2])

	dns.SetSRV("_etcd-client-ssl-blue._tcp."+etcdtest.Domain, records[2])
	awaitServers(t, discover("srv://"+etcdtest.Domain+"/blue"), members[2])

	// The target's certificate is good for its own name, but not for this domain.
	dns.SetSRV(service+"other.test", records[0])
	_, err := discover("srv://other.test").Get(bounded(t), "k")
	require.ErrorContains(t, err, "not other.test")

	dns.SetSRV("_etcd-client._tcp.plain.test", records[0])
	plain := discover("srv://plain.test")
	eventually(t, "the plaintext service is passed over", func() bool {
		return strings.Contains(client.Health(plain).String(), service+"plain.test")
	})
}

func TestAutoSyncFollowsTheReplacementOfEveryMember(t *testing.T) {
	t.Parallel()
	c := startCluster(t, etcdtest.Config{})
	cfg := configFor(c)
	cfg.AutoSyncInterval = 100 * time.Millisecond
	cli := connect(t, cfg)
	keepReading(t, cli)
	for _, old := range c.Members() {
		fresh := must(c.AddMember(t.Context(), false))
		awaitState(t, cli, fresh, health.Healthy)
		require.NoError(t, c.MoveLeader(t.Context(), fresh))
		require.NoError(t, c.RemoveMember(t.Context(), old))
	}
	awaitServers(t, cli, c.Members()...)
}
