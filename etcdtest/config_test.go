package etcdtest

import (
	"testing"
	"time"
)

func TestBadConfigIsNamed(t *testing.T) {
	t.Parallel()
	for cause, cfg := range map[string]Config{
		"size -1 is negative":                 {Size: -1},
		"JWT lifetime -1s":                    {JWT: -time.Second},
		"no-such-flag":                        {Size: 1, Flags: []string{"--no-such-flag"}},
		`Config.Release: etcd release "3.6"`:  {Release: "3.6"},
		`"../3.6.1" is not a full version`:    {Release: "../3.6.1"},
		"3.4.37 cannot be built":              {Release: "v3.4.37"},
		`Config.Binary: exec: "/no/etcd"`:     {Binary: "/no/etcd"},
		"etcd exited (exit status 1)":         {Binary: "false"},
		"Config.Binary or Config.Release, no": {Binary: "etcd", Release: "3.6.18"},
	} {
		_, err := Start(t.Context(), cfg)
		mustName(t, err, cause)
	}
}

func TestEnvironmentChoosesEtcdUnlessTheConfigDoes(t *testing.T) {
	for _, tc := range []struct{ binary, release, cause string }{
		{"/no/etcd", "", BinaryEnv + `: exec: "/no/etcd"`},
		{"", "latest", ReleaseEnv + `: etcd release "latest"`},
		{"etcd", "3.6.18", BinaryEnv + " or " + ReleaseEnv + ", not both"},
	} {
		t.Setenv(BinaryEnv, tc.binary)
		t.Setenv(ReleaseEnv, tc.release)
		_, err := Start(t.Context(), Config{})
		mustName(t, err, tc.cause)
	}

	path, err := Build(t.Context(), "")
	must(t, err)
	for _, cfg := range []Config{{Size: 1, Release: "v" + DefaultRelease}, {Size: 1, Binary: path}} {
		status, err := New(t, cfg).Members()[0].inspect(t.Context())
		must(t, err)
		if status.Version != DefaultRelease {
			t.Errorf("%+v runs etcd %s", cfg, status.Version)
		}
	}
}

func TestEachMemberGetsItsEnvironment(t *testing.T) {
	t.Parallel()
	threads := map[string]string{"m1": "3", "m2": "5"}
	c := New(t, Config{Size: 2, Release: DefaultRelease, Env: func(member string) []string { return []string{"GOMAXPROCS=" + threads[member]} }})
	for i, want := range []float64{3, 5} {
		got, err := c.Members()[i].Metric(t.Context(), "go_sched_gomaxprocs_threads")
		must(t, err)
		if got != want {
			t.Errorf("member %d has GOMAXPROCS %v, want %v", i+1, got, want)
		}
	}
}
