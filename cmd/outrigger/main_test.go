package main

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/outrigger/outrigger/etcdtest"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func bounded(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(tb.Context(), 30*time.Second)
	tb.Cleanup(cancel)
	return ctx
}

func eventually(tb testing.TB, what string, condition func() bool) {
	tb.Helper()
	require.Eventually(tb, condition, 30*time.Second, 10*time.Millisecond, what)
}

func startCluster(tb testing.TB, cfg etcdtest.Config) *etcdtest.Cluster {
	c := must(etcdtest.Start(tb.Context(), cfg))
	tb.Cleanup(func() { _ = c.Close() })
	return c
}

func endpointsFlag(c *etcdtest.Cluster) string {
	return "--endpoints=" + strings.Join(c.Endpoints(), ",")
}

func execute(ctx context.Context, args ...string) (string, error) {
	var out bytes.Buffer
	root := newRoot()
	root.SetArgs(args)
	root.SetOut(&out)
	root.SetErr(io.Discard)
	err := root.ExecuteContext(ctx)
	return out.String(), err
}

// sidecar is a running proxy.
type sidecar struct {
	url, web string
	// stop is SIGTERM, and returns the command's result.
	stop func() error
}

// freeAddresses finds two ports that were free a moment ago.
func freeAddresses() (string, string) {
	a, b := must(net.Listen("tcp", "127.0.0.1:0")), must(net.Listen("tcp", "127.0.0.1:0"))
	defer a.Close()
	defer b.Close()
	return a.Addr().String(), b.Addr().String()
}

func startProxy(tb testing.TB, c *etcdtest.Cluster, flags ...string) sidecar {
	for tries := 1; ; tries++ {
		listen, web := freeAddresses()
		ctx, cancel := context.WithCancel(context.Background())
		result := make(chan error, 1)
		go func() {
			_, err := execute(ctx, append([]string{"proxy", endpointsFlag(c), "--listen-addr", listen, "--metrics-addr", web}, flags...)...)
			result <- err
		}()
		s := sidecar{"http://" + listen, "http://" + web, sync.OnceValue(func() error { cancel(); return <-result })}
		tb.Cleanup(func() { _ = s.stop() })
		eventually(tb, "the proxy is ready", func() bool { code, _ := s.get("/readyz"); return code == http.StatusOK || len(result) > 0 })
		if len(result) == 0 {
			return s
		}
		require.Less(tb, tries, 3, "%v", s.stop()) // a port may have been taken meanwhile
	}
}

func (s sidecar) get(path string) (int, string) {
	resp, err := (&http.Client{Timeout: 5 * time.Second}).Get(s.web + path)
	if err != nil {
		return 0, ""
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	return resp.StatusCode, string(body)
}

// connect returns a plain clientv3 that knows only the proxy.
func (s sidecar) connect(tb testing.TB, user, password string) *clientv3.Client {
	cli := must(clientv3.New(clientv3.Config{Endpoints: []string{s.url}, Username: user, Password: password, Logger: zap.NewNop()}))
	tb.Cleanup(func() { _ = cli.Close() })
	return cli
}

func TestBadFlagsAreNamed(t *testing.T) {
	for args, want := range map[string]string{
		"status -w xml":                                 "use table or json",
		"status --endpoints ftp://a:1":                  "unknown scheme",
		"status --user alice":                           "--password",
		"status -d example.test --endpoints a:1":        "not both",
		"status --cacert /nonexistent":                  "/nonexistent",
		"proxy --listen-addr 0.0.0.0:0":                 "beyond loopback",
		"proxy --listen-addr https://127.0.0.1:0":       "needs --cert-file",
		"proxy --listen-addr unix:":                     "needs a path",
		"proxy --max-streams 0 --listen-addr unix:sock": "must be positive",
	} {
		_, err := execute(t.Context(), strings.Fields(args)...)
		assert.ErrorContains(t, err, want, args)
	}
}
