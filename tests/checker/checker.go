// Package checker runs Jepsen-style workloads on a real cluster under random faults,
// and checks the history against etcd's guarantees and against the client's own word.
package checker

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/etcdtest"
)

// The kinds of anomaly, for use with errors.Is.
var (
	ErrNotLinearizable = errors.New("history is not linearizable")
	ErrAppliedTwice    = errors.New("write applied twice")
	ErrDenied          = errors.New("write shows up although reported as not applied")
	ErrSet             = errors.New("set lost an element")
	ErrWatch           = errors.New("watch lost, repeated or invented an event")
	ErrLock            = errors.New("lock broke a promise")
	ErrNoProgress      = errors.New("workload made no progress")
)

// Config describes one run.
type Config struct {
	// Seed draws the faults and the operations. Their timing is the machine's.
	Seed uint64
	// Faults is how many faults to inject in turn.
	Faults int
	// Only, if set, is the one kind of fault to draw.
	Only string
	// ResetProxy, if set, aborts the clients' connections to their proxy. It follows each fault.
	ResetProxy func()
	// Connect makes a client under test. It is called for each of several.
	Connect func() (*clientv3.Client, error)
	// Crowd, if set, is how many callers of each client act together, as batching needs. The other workloads then slow down.
	Crowd int
	// Dir receives the history and its visualisation if there is an anomaly.
	Dir string
	// Clock, if set, is the file that this process's clock obeys. It adds the faults of
	// clocks, which also strike whatever else the process runs. The cluster must come from clock.ForMembers.
	Clock string
}

// Report counts what a run did.
type Report struct {
	// Succeeded, NotApplied and Unknown count writes by outcome.
	Succeeded, NotApplied, Unknown int
	Reads, FailedReads, Events     int
	// Holds and ServiceHolds count the wins of package lock's lock, and of the lock service's.
	Holds, ServiceHolds int
	// Snapshots counts the members that had to catch up by one.
	Snapshots int
	Faults    []string
}

const (
	clients = 3
	// callTimeout is short enough that some writes end in flight.
	callTimeout = 3 * time.Second
	// pace is the mean pause between two operations of one worker.
	pace, crowdPace = 12 * time.Millisecond, 250 * time.Millisecond
)

// run is the state that the workloads share.
type run struct {
	cfg     Config
	cluster *etcdtest.Cluster
	prefix  string
	start   time.Time
	journal journal
	values  atomic.Int64
	// revision is the highest that any worker has seen.
	revision atomic.Int64
	// leasesUnsound is when a member may last have revoked a lease that had time left.
	leasesUnsound atomic.Pointer[time.Time]
}

// A workload is operated by several workers at once, and then checked.
type workload interface {
	step(ctx context.Context, w *worker)
	check() error
}

type worker struct {
	*run
	id     int
	cli    *clientv3.Client
	random *rand.Rand
}

// Run works the cluster through the faults, heals it, and returns every anomaly found.
func Run(ctx context.Context, c *etcdtest.Cluster, cfg Config) (Report, error) {
	r := &run{cfg: cfg, cluster: c, prefix: fmt.Sprintf("check/%d/", cfg.Seed), start: time.Now()}
	r.journal.writes = map[string]*write{}
	var pool []*clientv3.Client
	for range clients {
		cli, err := cfg.Connect()
		if err != nil {
			return Report{}, err
		}
		defer cli.Close()
		pool = append(pool, cli)
	}
	watchers, err := r.startWatchers(ctx, pool)
	if err != nil {
		return Report{}, err
	}
	defer watchers.stop()

	workloads := []workload{newRegisters(r), newLists(r), &set{run: r}, newLocks(ctx, r), newServiceLocks(ctx, r)}
	if cfg.Crowd > 0 {
		workloads = append(workloads, newCrowd(r))
	}
	stop := r.startWorkers(ctx, pool, workloads)
	faults, err := r.injectFaults(ctx)
	stop()
	if err == nil {
		err = watchers.catchUp(ctx)
	}
	report := r.journal.report()
	report.Faults, report.Events = faults, watchers.events()

	anomalies := []error{err, watchers.check()}
	for _, w := range workloads {
		anomalies = append(anomalies, w.check())
	}
	if err = errors.Join(anomalies...); err != nil {
		err = errors.Join(fmt.Errorf("seed %d, faults %q, history in %s:\n%w", cfg.Seed, faults, cfg.Dir, err), r.save(watchers))
	}
	return report, err
}

// startWorkers gives each workload one worker per client. stop lets their calls end.
func (r *run) startWorkers(ctx context.Context, pool []*clientv3.Client, workloads []workload) (stop func()) {
	var workers sync.WaitGroup
	stopping, pause := make(chan struct{}), pace
	if r.cfg.Crowd > 0 {
		pause = crowdPace
	}
	for id := range len(pool) * len(workloads) {
		w := &worker{run: r, id: id, cli: pool[id%len(pool)], random: rand.New(rand.NewPCG(r.cfg.Seed, uint64(id)+1))}
		workers.Go(func() {
			for {
				select {
				case <-stopping:
					return
				case <-time.After(w.random.N(2 * pause)):
				}
				ctx, cancel := context.WithTimeout(ctx, callTimeout)
				workloads[id/len(pool)].step(ctx, w)
				cancel()
			}
		})
	}
	return func() {
		close(stopping)
		workers.Wait()
	}
}

func (r *run) now() int64 { return int64(time.Since(r.start)) }

// unique returns a value that no other write has.
func (r *run) unique() string { return fmt.Sprint("v", r.values.Add(1)) }
