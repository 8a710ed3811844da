package endpoint_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outrigger/outrigger/internal/endpoint"
)

func TestParseTakesEveryForm(t *testing.T) {
	for entry, want := range map[string]struct {
		URL, Address, ServerName string
		Security                 endpoint.Security
	}{
		"a:2379":                     {"a:2379", "a:2379", "a:2379", endpoint.Configured},
		"\t a:2379/ \r\n":            {"a:2379", "a:2379", "a:2379", endpoint.Configured},
		"HTTP://a:2379/":             {"http://a:2379", "a:2379", "a:2379", endpoint.Plaintext},
		"https://u:p@a:2379/v3":      {"https://a:2379", "a:2379", "a:2379", endpoint.TLS},
		"[::1]:2379":                 {"[::1]:2379", "[::1]:2379", "[::1]:2379", endpoint.Configured},
		"http://[fe80::1%25eth0]:23": {"http://[fe80::1%25eth0]:23", "[fe80::1%eth0]:23", "[fe80::1%eth0]:23", endpoint.Plaintext},
		"unix:///run/Etcd.sock":      {"unix:///run/Etcd.sock", "unix:///run/Etcd.sock", "Etcd.sock", endpoint.Configured},
		"UNIX:/run/etcd.sock":        {"unix:/run/etcd.sock", "unix:///run/etcd.sock", "etcd.sock", endpoint.Configured},
		"unix://localhost:2379":      {"unix://localhost:2379", "unix:localhost:2379", "localhost:2379", endpoint.Configured},
		"unixs:dir/etcd.sock":        {"unixs:dir/etcd.sock", "unix:dir/etcd.sock", "etcd.sock", endpoint.TLS},
	} {
		got, err := endpoint.Parse(entry)
		require.NoError(t, err, entry)
		assert.Equal(t, []endpoint.Endpoint{want}, got, entry)

		again, err := endpoint.Parse(want.URL)
		require.NoError(t, err)
		assert.Equal(t, got, again, "the clean form of %q reads differently", entry)
	}
}

func TestParseNamesWhatIsUnusable(t *testing.T) {
	for entry, want := range map[string]string{
		"ftp://a:1":           `"ftp://a:1": unknown scheme "ftp"`,
		"http://":             `"http://": missing host`,
		"a:99999":             `"a:99999": port "99999"`,
		"a:":                  `"a:": port ""`,
		"::1:2379":            "brackets around an IPv6 address",
		"a:1 b:2":             `unexpected ' '`,
		"unix://":             "missing socket path",
		"a\x1b[0m:1":          `"a\x1b[0m:1": contains a control character`,
		"http://u:secret@a:x": `"http://…@a:x"`,
	} {
		got, err := endpoint.Parse("good:1", entry)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "secret")
		assert.Len(t, got, 1, "the good entry is kept")
	}
}

func ExampleParse() {
	endpoints, _ := endpoint.Parse(" HTTPS://a:2379/ ", "", "https://A:2379, https://b:2379")
	for _, e := range endpoints {
		fmt.Println(e.URL)
	}
	// Output:
	// https://a:2379
	// https://b:2379
}
