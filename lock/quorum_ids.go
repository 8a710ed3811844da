package lock

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// clusterIDs remembers which cluster each of a quorum's clients leads to. It refuses two
// clients of one cluster, whose failure would count twice.
type clusterIDs struct {
	mu sync.Mutex
	// ids has 0 for a client that has not answered yet.
	ids []uint64
	// surveyed is set once every client has had time to answer, and a majority did.
	surveyed bool
	conflict error
}

func (r *clusterIDs) note(number int, id uint64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if other := slices.Index(r.ids, id); id != 0 && other >= 0 && other != number {
		r.conflict = fmt.Errorf("%w: numbers %d and %d both answer for %x", ErrSameCluster, other, number, id)
	}
	r.ids[number] = id
	return r.conflict
}

// identify waits for all clients, the first time. An attempt itself goes on with the
// fastest majority, and might never hear from the slower of two clients of one cluster.
func (q *Quorum) identify(ctx context.Context, readableKey string) error {
	r := &q.clusterIDs
	r.mu.Lock()
	surveyed := r.surveyed
	r.mu.Unlock()
	if !surveyed {
		step, cancel := context.WithTimeout(ctx, q.cfg.StepTimeout)
		defer cancel()
		var asking sync.WaitGroup
		for i, cli := range q.clients {
			asking.Go(func() {
				if resp, err := cli.Get(step, readableKey, clientv3.WithSerializable()); err == nil && r.note(i, resp.Header.GetClusterId()) != nil {
					cancel()
				}
			})
		}
		asking.Wait()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	known := slices.DeleteFunc(slices.Clone(r.ids), func(id uint64) bool { return id == 0 })
	r.surveyed = r.surveyed || len(known) >= q.majority()
	return cmp.Or(r.conflict, context.Cause(ctx))
}
