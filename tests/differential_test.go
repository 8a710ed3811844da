package tests

import (
	"errors"
	"io"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/etcdtest"
)

// deployment is a cluster as one client meets it.
type deployment struct {
	cfg clientv3.Config
	// self is the member that serves the client.
	self *etcdtest.Member
	// requireLeader is for a cluster in which the calls would otherwise all wait.
	requireLeader bool
	// noProgress is for a server that does not answer progress requests.
	noProgress bool
}

func deployAlone(t *testing.T, cfg etcdtest.Config) (*etcdtest.Cluster, deployment) {
	cfg.Size = 1
	c := startCluster(t, cfg)
	return c, deployment{cfg: configFor(c), self: c.Members()[0]}
}

func deployWithUser(cfg etcdtest.Config, user, password string) func(*testing.T) deployment {
	return func(t *testing.T) deployment {
		c, d := deployAlone(t, cfg)
		require.NoError(t, errors.Join(c.AddUser(t.Context(), appUser, appPassword, "a"), c.EnableAuth(t.Context())))
		d.cfg.Username, d.cfg.Password = user, password
		return d
	}
}

func deployments() map[string]func(*testing.T) deployment {
	plain := func(cfg etcdtest.Config) func(*testing.T) deployment {
		return func(t *testing.T) deployment {
			_, d := deployAlone(t, cfg)
			return d
		}
	}
	return map[string]func(*testing.T) deployment{
		"plain":         plain(etcdtest.Config{}),
		"TLS":           plain(etcdtest.Config{ClientCertAuth: true}),
		"simple tokens": deployWithUser(etcdtest.Config{}, etcdtest.RootUser, etcdtest.RootPassword),
		"JWT":           deployWithUser(etcdtest.Config{JWT: time.Hour}, etcdtest.RootUser, etcdtest.RootPassword),
		"non-root":      deployWithUser(etcdtest.Config{}, appUser, appPassword),
		"learner": func(t *testing.T) deployment {
			c, d := deployAlone(t, etcdtest.Config{})
			d.self = must(c.AddMember(t.Context(), true))
			d.cfg.Endpoints, d.noProgress = []string{d.self.Endpoint()}, true
			d.cfg.DialTimeout = time.Millisecond // also clientv3's wait for a first renewal, which never comes
			return d
		},
		"no quorum": func(t *testing.T) deployment {
			c := startCluster(t, etcdtest.Config{})
			self := must(c.Follower(t.Context()))
			self.Isolate()
			eventually(t, "it knows no leader", func() bool { return must(self.Metric(t.Context(), "etcd_server_has_leader")) == 0 })
			return deployment{cfg: clientv3.Config{Endpoints: []string{self.Endpoint()}}, self: self, requireLeader: true, noProgress: true}
		},
		"grpc-proxy": func(t *testing.T) deployment {
			c, d := deployAlone(t, etcdtest.Config{})
			d.cfg.Endpoints, d.noProgress = []string{must(c.StartGRPCProxy(t.Context()))}, true
			return d
		},
	}
}

func playTranscript(t *testing.T, d deployment, connect func(clientv3.Config) (*clientv3.Client, error)) *transcript {
	d.cfg.Logger, d.cfg.MaxUnaryRetries = zap.NewNop(), 3 // clientv3 would try some calls a hundred times
	tr := &transcript{cli: must(connect(d.cfg)), called: map[string]bool{}, progress: !d.noProgress}
	defer tr.cli.Close()
	for _, part := range []func(){tr.keys, tr.streams, tr.services, func() { tr.maintenance(d.self.ID(), d.cfg.Endpoints[0]) }, tr.snapshots, tr.dial, tr.auth, tr.endings} {
		tr.ctx = bounded(t)
		if d.requireLeader {
			tr.ctx = clientv3.WithRequireLeader(tr.ctx)
		}
		part()
	}
	return tr
}

func (tr *transcript) dial() {
	conn, _ := tr.invoke("Dial", tr.cli.Endpoints()[0])[0].Interface().(io.Closer)
	tr.note("Dial", nil, conn.Close())
}

func TestEveryMethodAnswersAsClientv3Does(t *testing.T) {
	t.Parallel()
	for name, deploy := range deployments() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			theirs, own := deploy(t), deploy(t)
			var stock, ours *transcript
			var both sync.WaitGroup
			both.Go(func() { stock = playTranscript(t, theirs, clientv3.New) })
			ours = playTranscript(t, own, func(cfg clientv3.Config) (*clientv3.Client, error) { return client.New(cfg) })
			both.Wait()

			for i, want := range stock.steps[:min(len(stock.steps), len(ours.steps))] {
				got := ours.steps[i]
				assert.True(t, want.result == got.result, "%s: clientv3 gives %s, Outrigger %s", want.what, want.result, got.result)
				assert.True(t, sameError(want.err, got.err) || explainsRefusedWatch(want.err, got.err), "%s: clientv3 gives %T %v, Outrigger %T %v", want.what, want.err, want.err, got.err, got.err)
			}
			require.Equal(t, len(stock.steps), len(ours.steps))
			if name != "plain" {
				return
			}
			accessors := []string{"ActiveConnection", "Ctx", "GetLogger", "WithLogger"}
			for method := range reflect.TypeOf(ours.cli).Methods() {
				assert.True(t, ours.called[method.Name] || slices.Contains(accessors, method.Name), "the script leaves out %s", method.Name)
			}
		})
	}
}

// sameError takes sentinels for comparable values, and gRPC's statuses for pointers to equal ones.
func sameError(want, got error) bool {
	return want == got || reflect.TypeOf(want) == reflect.TypeOf(got) && want.Error() == got.Error()
}

// explainsRefusedWatch is the one exception, which the manual lists: where clientv3 reports that a
// watch's token was refused, Outrigger has tried to log in, and says why that failed.
func explainsRefusedWatch(want, got error) bool {
	return want != nil && strings.HasPrefix(want.Error(), "rpc error: ") && got == rpctypes.ErrAuthFailed
}
