// Package etcdtest runs real etcd members as child processes on loopback, and breaks them
// on request. It needs Go alone, on Linux or macOS: no root, container or installed etcd.
//
//	cluster := etcdtest.New(t, etcdtest.Config{})
//
// The first use builds etcd, which can take a few minutes, and caches it: see [Build].
// No child process outlives the program, however that ends.
//
// Clients reach each member through a relay, and members reach each other through relays
// too; network faults are injected there. The package's own calls, and [Cluster.Admin],
// bypass the client relays.
package etcdtest
