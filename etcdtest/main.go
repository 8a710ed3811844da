package etcdtest

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

const (
	// BinaryEnv names the environment variable that swaps in another etcd binary.
	BinaryEnv = "OUTRIGGER_ETCD"

	roleEnv    = "OUTRIGGER_CLUSTER_ROLE"
	roleEtcd   = "etcd"
	roleReaper = "reaper"
)

// Main must be the first call in main or TestMain of a program that uses
// [Start]. In the program itself it returns at once. In a child started by
// this package it does that child's job and never returns.
func Main() {
	switch os.Getenv(roleEnv) {
	case roleEtcd:
		etcdmain.Main(os.Args)
		os.Exit(0)
	case roleReaper:
		reap(os.Stdin, os.Args[len(os.Args)-1])
		os.Exit(0)
	}
}
