package clock

import (
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/outrigger/outrigger/etcdtest"
)

func TestEachMemberHasItsOwnClock(t *testing.T) {
	if !Skewable() || os.Getenv(etcdtest.BinaryEnv) != "" {
		t.Skip("needs the overlay, and an etcd built with it")
	}
	base := filepath.Join(t.TempDir(), "clock")
	cfg, err := ForMembers(t.Context(), etcdtest.Config{Size: 2}, base)
	require.NoError(t, err)
	members := etcdtest.New(t, cfg).Members()
	timeOn := func(m *etcdtest.Member) time.Time {
		resp, err := http.Get(m.DirectEndpoint() + "/version")
		require.NoError(t, err)
		defer resp.Body.Close()
		date, err := http.ParseTime(resp.Header.Get("Date"))
		require.NoError(t, err)
		return date
	}
	require.NoError(t, Set(MemberFile(base, members[0].Name), Skew{Jump: time.Hour}))
	require.InDelta(t, 60, timeOn(members[0]).Sub(timeOn(members[1])).Minutes(), 1)
}

func TestClockJumpsAndDrifts(t *testing.T) {
	if !Skewable() {
		t.Skip("needs the overlay")
	}
	path := filepath.Join(t.TempDir(), "clock")
	require.NoError(t, Set(path, Skew{}))
	require.NoError(t, Follow(path))

	before := time.Now()
	require.NoError(t, Set(path, Skew{Jump: -time.Hour}))
	require.InDelta(t, -60, time.Now().Round(0).Sub(before.Round(0)).Minutes(), 1, "the time of day")
	require.InDelta(t, 0, time.Since(before).Minutes(), 1, "the monotonic clock")

	// At this rate, the timer would outlast the test if it kept true time.
	require.NoError(t, Set(path, Skew{Drift: 1e5}))
	<-time.After(time.Hour)
	require.GreaterOrEqual(t, time.Since(before), time.Hour)
	require.NoError(t, Set(path, Skew{}))
}
