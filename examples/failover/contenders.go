package main

import (
	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/tests/load"
)

// A contender is a client that the demo can run.
type contender struct {
	load.Contender
	description string
}

func contenders() []contender {
	tuned, once := load.Tuned(), load.Outrigger(client.WithExactlyOnceWrites("receipts"))
	tuned.Name, once.Name = "tuned", "exactly-once"
	return []contender{
		{load.Stock(), "the official client, with its defaults"},
		{tuned, "clientv3 with keepalive, require-leader and 500 ms per try of a read"},
		{load.Outrigger(), "this library, with its defaults"},
		{once, "this library, with WithExactlyOnceWrites"},
	}
}
