package tests

import (
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/checker"
)

func TestAWaiterOnALeaderThatIsCutOffSharesTheLockWithNobody(t *testing.T) {
	t.Parallel()
	for name, dial := range map[string]func(*testing.T, *etcdtest.Cluster) *clientv3.Client{
		"outrigger": func(t *testing.T, c *etcdtest.Cluster) *clientv3.Client { return connect(t, configFor(c)) },
		"clientv3": func(t *testing.T, c *etcdtest.Cluster) *clientv3.Client {
			return connectStock(t, clientv3.Config{Endpoints: []string{must(c.Leader(t.Context())).Endpoint()}})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, etcdtest.Config{})
			require.NoError(t, checker.CutOffWaiters(t.Context(), c, dial(t, c).ActiveConnection()))
		})
	}
}
