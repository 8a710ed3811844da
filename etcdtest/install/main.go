// Install builds the etcd that package etcdtest runs, unless it is cached, and prints its
// path. It takes the first build out of a test's time limit.
//
//	go run github.com/outrigger/outrigger/etcdtest/install [RELEASE]
package main

import (
	"context"
	"flag"
	"fmt"
	"log"

	"github.com/outrigger/outrigger/etcdtest"
)

func main() {
	log.SetFlags(0)
	flag.Usage = func() { log.Printf("usage: install [RELEASE], which is %s by default", etcdtest.DefaultRelease) }
	flag.Parse()
	if flag.NArg() > 1 {
		log.Fatalf("install: unexpected argument %q: give one release", flag.Arg(1))
	}
	path, err := etcdtest.Build(context.Background(), flag.Arg(0))
	if err != nil {
		log.Fatal("install: ", err)
	}
	fmt.Println(path)
}
