package client_test

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/tests/fake"
)

func (r *rig) observeLogs() *observer.ObservedLogs {
	core, logs := observer.New(zap.InfoLevel)
	r.cfg.Logger = zap.New(core)
	return logs
}

func TestEachChangeOfStateIsLoggedOnce(t *testing.T) {
	simulate(t, func(r *rig) {
		logs := r.observeLogs()
		r.cfg.Endpoints = append(r.cfg.Endpoints, "nowhere:2379")
		r.connect()
		r.read(10 * time.Second)
		r.expect(logs.Len() == 1, "for a name that does not resolve: %v", logs.All())
		logs.TakeAll()
		r.follower.SetFaults(fake.Down)
		r.read(10 * time.Second)
		r.follower.SetFaults(fake.None)
		r.read(2 * time.Second)
		r.expect(logs.Len() == 2, "for a restart: %v", logs.All())
	})
}

func TestAQuietClientSendsNothing(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect()
		r.read(time.Second)
		before := r.cluster.Calls()
		time.Sleep(time.Hour)
		r.expect(r.cluster.Calls() == before, "%d calls in an idle hour", r.cluster.Calls()-before)
	})
}

func TestAnIdleClientKeepsToThePingPolicy(t *testing.T) {
	simulate(t, func(r *rig) {
		r.cfg.DialKeepAliveTime, r.cfg.DialKeepAliveTimeout, r.cfg.PermitWithoutStream = 10*time.Second, time.Second, true
		r.connect()
		time.Sleep(90 * time.Second)
		for _, m := range r.cluster.Members {
			r.expect(len(m.Dials()) == 1 && m.OpenConns() == 1, "%s was dialed %d times", m.Name, len(m.Dials()))
		}
	})
}

func TestTwoURLsOfOneMemberTakeOneShare(t *testing.T) {
	simulate(t, func(r *rig) {
		r.cfg.Endpoints = append(r.cfg.Endpoints, r.follower.Name+":22379")
		r.connect()
		r.read(3 * time.Second)
		r.expect(r.follower.Calls(get) == 50, "it took %d of 150 reads", r.follower.Calls(get))
	})
}

func TestSetEndpointsToleratesAMessAndDrainsWhatItRemoves(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect()
		r.leader.SetHook(on(put, holdFor(3*time.Second)))
		time.AfterFunc(time.Second, func() { r.cli.SetEndpoints(" b:2379 ", "HTTP://c:2379/", "http://b:2379") })
		_, err := r.cli.Put(r.Context(), "k", "v")
		r.must(err)
		r.read(2 * time.Second)
		r.expect(r.leader.OpenConns() == 0 && r.leader.Calls(get) == 0, "the removed endpoint is still in use")
		r.expect(len(client.Health(r.cli).Members) == 2, "%v", client.Health(r.cli))
		r.expect(len(r.follower.Dials()) == 1 && len(r.other.Dials()) == 1, "an endpoint that stayed was dialed again")
	})
}

func TestStatusGoesToTheNamedMemberEvenIfItIsOut(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect()
		r.follower.SetFaults(fake.Isolated)
		r.read(time.Second)
		resp, err := r.cli.Status(r.within(time.Second), r.follower.Endpoint)
		r.must(err)
		r.expect(r.state(r.follower).Out() && resp.Header.MemberId == r.follower.ID, "%x answered", resp.Header.MemberId)
		synctest.Wait()
		r.expect(r.follower.OpenConns() == 1, "%d connections are open", r.follower.OpenConns())
	})
}

// callCounter is a stats handler.
type callCounter struct{ calls atomic.Int64 }

func (c *callCounter) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context {
	c.calls.Add(1)
	return ctx
}
func (*callCounter) HandleRPC(context.Context, stats.RPCStats)                         {}
func (*callCounter) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (*callCounter) HandleConn(context.Context, stats.ConnStats)                       {}

func TestTheCallersHooksSeeItsCallsAndNoOthers(t *testing.T) {
	simulate(t, func(r *rig) {
		var handler, interceptors callCounter
		count := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			interceptors.calls.Add(1)
			return next(ctx, method, req, reply, cc, opts...)
		}
		r.cfg.DialOptions = append(r.cfg.DialOptions,
			grpc.WithStatsHandler(&handler), grpc.WithUnaryInterceptor(count), grpc.WithChainUnaryInterceptor(count))
		r.connect()
		r.read(time.Second)
		_, err := r.cli.Status(r.Context(), r.other.Endpoint)
		r.must(err)
		r.expect(handler.calls.Load() == 51, "the stats handler saw %d of 51 calls", handler.calls.Load())
		r.expect(interceptors.calls.Load() == 2*51, "two interceptors saw %d calls between them", interceptors.calls.Load())
	})
}

func TestMaxUnaryRetriesBoundsTheAttempts(t *testing.T) {
	simulate(t, func(r *rig) {
		r.cfg.MaxUnaryRetries = 3
		r.connect()
		r.cluster.SetHook(on(put, failWith(rpctypes.ErrGRPCRequestTooManyRequests)))
		_, err := r.cli.Put(r.Context(), "k", "v")
		r.expect(err == rpctypes.ErrTooManyRequests && r.cluster.Calls(put) == 3, "%v after %d attempts", err, r.cluster.Calls(put))
	})
}

// The bubble itself fails the test if a goroutine is left.
func TestCloseEndsCallsProbesAndConnections(t *testing.T) {
	simulate(t, func(r *rig) {
		r.connect()
		r.leader.SetFaults(fake.Isolated)
		r.follower.SetFaults(fake.Blackholed)
		r.other.SetFaults(fake.Down)
		time.AfterFunc(time.Second, func() { _ = r.cli.Close() })
		start := time.Now()
		_, err := r.cli.Get(r.Context(), "k")
		r.expect(err != nil && time.Since(start) == time.Second, "got %v after %v", err, time.Since(start))
		synctest.Wait()
		dials := len(r.other.Dials())
		time.Sleep(time.Minute)
		r.expect(r.leader.OpenConns()+r.follower.OpenConns() == 0 && len(r.other.Dials()) == dials, "the client is still connecting")
	})
}
