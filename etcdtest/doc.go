// Package etcdtest runs real etcd members as child processes on loopback, and
// breaks them on request. It needs no root, container or installed etcd: each
// child is the current executable, so the program must call [Main] first.
//
//	func TestMain(m *testing.M) {
//		cluster.Main()
//		m.Run()
//	}
//
// Set OUTRIGGER_ETCD to the path of an etcd binary (3.4 or later) to run that
// instead of the linked server.
//
// Clients reach each member through a relay, and members reach each other
// through relays too; network faults are injected there. The package's own
// calls, and [Cluster.Admin], bypass the client relays.
//
// The package runs on Linux and macOS.
package etcdtest
