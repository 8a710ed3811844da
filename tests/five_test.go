package tests

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
)

func TestFiveMembersLoseNoRead(t *testing.T) {
	t.Parallel()
	// Each fault gets the members with the leader first.
	for name, inject := range map[string]func(*etcdtest.Cluster, []*etcdtest.Member) error{
		"leader in the minority": func(c *etcdtest.Cluster, m []*etcdtest.Member) error { c.Partition(m[:2], m[2:]); return nil },
		"leader in the majority": func(c *etcdtest.Cluster, m []*etcdtest.Member) error { c.Partition(m[:3], m[3:]); return nil },
		"bridge":                 func(c *etcdtest.Cluster, m []*etcdtest.Member) error { c.Partition(m[:2], m[3:]); return nil },
		"two followers":          func(_ *etcdtest.Cluster, m []*etcdtest.Member) error { m[1].Blackhole(); return m[2].Freeze() },
		"leader and follower":    func(_ *etcdtest.Cluster, m []*etcdtest.Member) error { m[1].Isolate(); return m[0].Freeze() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, etcdtest.Config{Size: 5})
			run := must(load.Start(t.Context(), connect(t, configFor(c)), load.Config{}))
			defer run.Close()
			members := c.Members()
			i := slices.Index(members, must(c.Leader(t.Context())))
			members[0], members[i] = members[i], members[0]

			require.NoError(t, inject(c, members))
			awaitCalls(t, run, 600)
			require.NoError(t, c.Heal(t.Context()))
			require.NoError(t, run.Verify(bounded(t), c.Admin(), notApplied))
			assert.Empty(t, run.Summary(time.Time{}, time.Time{}).Get.Errors)
		})
	}
}
