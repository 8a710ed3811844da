// Package partial has the faults that spare some calls, for the tests to judge
// their outcomes and the benchmark their durations. Each needs a cluster of its own.
package partial

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
)

const (
	// Rate is the number of held calls that are made each second.
	Rate = 75
	// Deadline limits the calls that a fault may hit, and patience the others.
	Deadline, patience = 2 * time.Second, time.Minute
)

// A Dial makes the client under test, which its caller closes.
type Dial func(clientv3.Config) *clientv3.Client

// A Result is how the calls went, and how many of them were sent down the bad path.
type Result struct {
	load.Stats
	Sent int
}

// A Held is a path to the leader that holds one kind of call, and passes small Puts.
type Held struct {
	Name string
	// Op is a call of that kind.
	Op    clientv3.Op
	holds func(etcdtest.Message) bool
}

const large = 100_000

func largePut() clientv3.Op { return clientv3.OpPut("large", strings.Repeat("v", large)) }

// AllHeld returns a path for each kind of call.
func AllHeld() []Held {
	linearizable := func(m etcdtest.Message) bool {
		r := &pb.RangeRequest{}
		isRange := m.Method == pb.KV_Range_FullMethodName && !m.Reply
		return isRange && proto.Unmarshal(m.Data, r) == nil && !r.GetSerializable()
	}
	largeReply := func(m etcdtest.Message) bool { return m.Reply && len(m.Data) >= large }
	return []Held{
		{"Linearizable reads", clientv3.OpGet("small"), linearizable},
		{"Values of 100 KB", clientv3.OpGet("large"), largeReply},
		{"Ranges of 100 KB", clientv3.OpGet("l", clientv3.WithPrefix()), largeReply},
		{"Deletes", clientv3.OpDelete("deleted"), func(m etcdtest.Message) bool { return m.Method == pb.KV_DeleteRange_FullMethodName }},
		{"Puts of 100 KB", largePut(), func(m etcdtest.Message) bool { return !m.Reply && len(m.Data) >= large }},
	}
}

// Run makes 150 such calls beside small Puts, none of which may fail. Calling heal opens
// the path, and waits until the client uses it again.
func (h Held) Run(ctx context.Context, c *etcdtest.Cluster, dial Dial) (r Result, heal func(context.Context) error, err error) {
	leader, err := c.Leader(ctx)
	if err != nil {
		return r, nil, err
	}
	path, err := c.StartCallProxy(leader)
	if err != nil {
		return r, nil, err
	}
	followers := slices.DeleteFunc(c.Endpoints(), func(endpoint string) bool { return endpoint == leader.Endpoint() })
	cli := dial(clientv3.Config{Endpoints: append(followers, path.Endpoint)})
	call := do(cli, h.Op)
	if err := errors.Join(do(cli, largePut())(ctx), warmUp(ctx, call)); err != nil {
		return r, nil, err
	}

	var sent atomic.Int64
	var healed atomic.Bool
	path.Hold(func(m etcdtest.Message) bool {
		if h.holds(m) && !strings.Contains(string(m.Data), "outrigger-probe") {
			sent.Add(1)
		}
		return h.holds(m) && !healed.Load()
	})
	writes := load.Series(ctx, 400, 200, patience, do(cli, clientv3.OpPut("written", "small")))
	r.Stats = load.Series(ctx, 150, Rate, Deadline, call)()
	err = errors.Join(writes().Errors...)
	r.Sent = int(sent.Load())
	return r, func(ctx context.Context) (failure error) {
		healed.Store(true)
		before := sent.Load()
		err := load.Until(ctx, "the path is used again", func() bool {
			failure = call(ctx)
			return failure != nil || sent.Load() > before+3
		})
		return errors.Join(failure, err)
	}, err
}

func do(cli *clientv3.Client, op clientv3.Op) func(context.Context) error {
	return func(ctx context.Context) error {
		_, err := cli.Do(ctx, op)
		return err
	}
}

// warmUp shows the client how long a call usually takes.
func warmUp(ctx context.Context, call func(context.Context) error) (err error) {
	for i := 0; i < 30 && err == nil; i++ {
		err = call(ctx)
	}
	return err
}
