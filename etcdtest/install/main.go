// Install builds the etcd that package etcdtest runs, unless it is cached, and prints its
// path. It takes the first build out of a test's time limit.
//
//	go run github.com/outrigger/outrigger/etcdtest/install [RELEASE [BUILD FLAG...]]
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"strings"

	"github.com/outrigger/outrigger/etcdtest"
)

func main() {
	log.SetFlags(0)
	flag.Usage = func() {
		log.Printf("usage: install [RELEASE [BUILD FLAG...]]; the release is %s if absent or empty", etcdtest.DefaultRelease)
	}
	flag.Parse()
	buildFlags := flag.Args()[min(1, flag.NArg()):]
	if len(buildFlags) > 0 && !strings.HasPrefix(buildFlags[0], "-") {
		log.Fatalf("install: unexpected argument %q: give one release", buildFlags[0])
	}
	path, err := etcdtest.Build(context.Background(), flag.Arg(0), buildFlags...)
	if err != nil {
		log.Fatal("install: ", err)
	}
	fmt.Println(path)
}
