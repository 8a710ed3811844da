package harm

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/retry"
)

// Work is what a client does, from its start.
type Work struct {
	// Readers get one value, Listers the range of ListKeys values, and Writers put one, each Calls times.
	Readers, Listers, Writers, Calls int
	ValueSize, ListKeys              int
	// Bursts, if set, is how often all that is done, with Gap in between.
	Bursts int
	Gap    time.Duration
	// Backlog makes it also watch the listed keys from their first revision, until it has them all.
	Backlog bool
	// Idle is how long it then does nothing.
	Idle time.Duration
	// Deadline is that of each call.
	Deadline time.Duration
	// CountHedges costs a hook.
	CountHedges bool
}

// job is what the parent tells a client's process.
type job struct {
	Work
	Outrigger          bool
	Endpoints          []string
	CAFile             string
	Username, Password string
	Prefix             string
	FirstRevision      int64
}

const jobEnv = "OUTRIGGER_HARM_JOB"

// Main must be called first in main or TestMain of a program that uses [Compare]. In the
// program itself it returns at once. In a client's process it does the work, and never returns.
func Main() {
	text, ok := os.LookupEnv(jobEnv)
	if !ok {
		return
	}
	var j job
	if err := json.Unmarshal([]byte(text), &j); err != nil {
		log.Fatal(err)
	}
	r, err := j.run()
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(r)
	}
	if err != nil {
		log.Fatal(err)
	}
	os.Exit(0)
}

func (j *job) run() (r Result, err error) {
	core, logs := observer.New(zap.WarnLevel)
	cfg := clientv3.Config{Endpoints: j.Endpoints, Username: j.Username, Password: j.Password, Logger: zap.NewNop()}
	if j.CAFile != "" {
		if cfg.TLS, err = (transport.TLSInfo{TrustedCAFile: j.CAFile}).ClientConfig(); err != nil {
			return r, err
		}
	}
	var hedges atomic.Int64
	var opts []client.Option
	if j.CountHedges {
		opts = append(opts, client.WithHooks(client.Hooks{Event: func(e retry.Event) {
			if e.Kind == retry.Hedged {
				hedges.Add(1)
			}
		}}))
	}

	fmt.Println() // tells the parent to start its clock
	start := time.Now()
	var cli *clientv3.Client
	if j.Outrigger {
		cfg.Logger = zap.New(core)
		cli, err = client.New(cfg, opts...)
	} else {
		cli, err = clientv3.New(cfg)
	}
	if err != nil {
		return r, err
	}
	for burst := range max(j.Bursts, 1) {
		if burst > 0 {
			time.Sleep(j.Gap)
		}
		j.burst(cli, &r)
	}
	r.Took = time.Since(start)
	time.Sleep(j.Idle)
	if j.CountHedges {
		time.Sleep(50 * time.Millisecond) // for the last events
	}
	r.Hedges, r.Ejections = int(hedges.Load()), logs.FilterMessage("etcd member is out").Len()
	return r, nil
}

func (j *job) burst(cli *clientv3.Client, r *Result) {
	var mu sync.Mutex
	var callers sync.WaitGroup
	start := func(count, calls int, call func(context.Context, int) error) {
		for caller := range count {
			callers.Go(func() {
				for range calls {
					ctx, cancel := context.WithTimeout(context.Background(), j.Deadline)
					err := call(ctx, caller)
					cancel()
					if err != nil {
						mu.Lock()
						r.Failed, r.Error = r.Failed+1, err.Error()
						mu.Unlock()
					}
				}
			})
		}
	}
	value, list := strings.Repeat("v", j.ValueSize), j.Prefix+"list/"
	start(j.Readers, j.Calls, func(ctx context.Context, _ int) error { _, err := cli.Get(ctx, list+"0"); return err })
	start(j.Listers, j.Calls, func(ctx context.Context, _ int) error {
		_, err := cli.Get(ctx, list, clientv3.WithPrefix())
		return err
	})
	start(j.Writers, j.Calls, func(ctx context.Context, caller int) error {
		_, err := cli.Put(ctx, fmt.Sprint(j.Prefix, "written/", caller), value)
		return err
	})
	if j.Backlog {
		start(1, 1, func(ctx context.Context, _ int) error {
			left := max(j.ListKeys, 1)
			for resp := range cli.Watch(ctx, list, clientv3.WithPrefix(), clientv3.WithRev(j.FirstRevision)) {
				left -= len(resp.Events)
				if left == 0 {
					return nil
				}
			}
			return fmt.Errorf("the watch ended %d events short", left)
		})
	}
	callers.Wait()
}
