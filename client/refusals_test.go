package client_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/fake"
)

func TestStreamsThatRequireALeaderAreRefusedFromRecv(t *testing.T) {
	simulateWith(t, fake.Config{Register: fake.RegisterWatch}, func(r *rig) {
		r.connect()
		r.cluster.Elect(nil)
		_, _ = r.cli.Get(r.within(6*time.Second), "k")
		ctx, start := clientv3.WithRequireLeader(r.within(time.Second)), time.Now()
		watch, err := pb.NewWatchClient(r.cli.ActiveConnection()).Watch(ctx)
		r.must(err)
		_, err = watch.Recv()
		assert.Equal(r, rpctypes.ErrGRPCNoLeader, err)
		_, err = r.cli.KeepAliveOnce(ctx, 1)
		assert.Equal(r, rpctypes.ErrNoLeader, err)
		renewals, err := r.cli.KeepAlive(ctx, 1)
		r.must(err)
		assert.Nil(r, <-renewals)
		assert.Zero(r, time.Since(start))
	})
}

func TestWritesOutlastASecondLossOfTheLeader(t *testing.T) {
	for _, maxAttempts := range []uint{0, 1} {
		simulate(t, func(r *rig) {
			r.cfg.Endpoints, r.cfg.MaxUnaryRetries = r.cfg.Endpoints[:1], maxAttempts
			r.connect()
			for _, outage := range []time.Duration{20 * time.Millisecond, 2 * time.Second} {
				r.cluster.Elect(nil)
				time.AfterFunc(outage, func() { r.cluster.Elect(r.leader) })
				r.concurrently(50, func() error {
					_, err := r.cli.Put(r.within(10*time.Second), "k", "v")
					return err
				})
				time.Sleep(500 * time.Millisecond)
			}
			assert.EqualValues(r, 100, r.cluster.Store.Version("k"))
			assert.LessOrEqual(r, r.cluster.Calls(put), 250, "the writes did not wait in the client")
		})
	}
}

func TestAWriteThatIsGivenUpGetsEtcdsOwnTimeout(t *testing.T) {
	for want, newLeader := range map[error]bool{rpctypes.ErrTimeoutDueToLeaderFail: true, rpctypes.ErrTimeoutDueToConnectionLost: false} {
		simulate(t, func(r *rig) {
			r.connect()
			r.leader.SetFaults(fake.Blackholed)
			if newLeader {
				r.cluster.Elect(r.follower)
			}
			ctx, recorder := retry.WithRecorder(r.within(time.Minute))
			_, err := r.cli.Put(ctx, "k", "v")
			assert.Equal(r, want, err)
			assert.Equal(r, retry.Unknown, retry.OutcomeOf(err))
			assert.ErrorContains(r, recorder.Last().Attempts[0].Err, "no reply from "+r.leader.Endpoint)
		})
	}
}

func TestSetEndpointsHoldsUntilTheNextSync(t *testing.T) {
	simulate(t, func(r *rig) {
		r.cfg.AutoSyncInterval = time.Minute
		r.connect()
		_, err := r.cli.MemberList(r.within(time.Second))
		r.must(err)
		r.cli.SetEndpoints("http://" + r.other.Endpoint)
		r.read(time.Second)
		assert.Equal(r, 50, r.other.Calls(get))
		time.Sleep(time.Minute)
		r.read(time.Second)
		assert.Positive(r, r.follower.Calls(get))
	})
}

// endsAfterCreated answers one create, and ends the stream.
type endsAfterCreated struct {
	pb.UnimplementedWatchServer
	member *fake.Member
}

func (s endsAfterCreated) Watch(stream pb.Watch_WatchServer) error {
	if _, err := stream.Recv(); err != nil {
		return err
	}
	select {
	case <-time.After(time.Millisecond):
	case <-stream.Context().Done():
		return stream.Context().Err()
	}
	return stream.Send(&pb.WatchResponse{Header: s.member.Header(1), Created: true})
}

func TestAStreamThatKeepsEndingBacksOff(t *testing.T) {
	register := func(m *fake.Member, server *grpc.Server) { pb.RegisterWatchServer(server, endsAfterCreated{member: m}) }
	simulateWith(t, fake.Config{Register: register}, func(r *rig) {
		r.connect()
		r.watch(r.Context())
		time.Sleep(10 * time.Second)
		assert.InDelta(r, 18, r.cluster.Calls(pb.Watch_Watch_FullMethodName), 10)
	})
}

func TestHealthSendsNothing(t *testing.T) {
	simulate(t, func(r *rig) {
		var handler callCounter
		r.cfg.DialOptions = append(r.cfg.DialOptions, grpc.WithStatsHandler(&handler))
		cfg, err := client.Configure(r.cfg)
		r.must(err)
		cli, err := clientv3.New(cfg)
		r.must(err)
		assert.Len(r, client.Health(cli).Members, 3)
		time.Sleep(time.Minute)
		r.must(cli.Close())
		assert.Empty(r, client.Health(cli).Members)
		assert.Zero(r, r.cluster.Calls()+int(handler.calls.Load()))
	})
}

// issuer gives out a new token for each login.
type issuer struct{ pb.UnimplementedAuthServer }

func (issuer) Authenticate(context.Context, *pb.AuthenticateRequest) (*pb.AuthenticateResponse, error) {
	return &pb.AuthenticateResponse{Token: fmt.Sprint("token", time.Now().UnixNano())}, nil
}

func TestAMemberThatRefusesEveryTokenCausesFewLogins(t *testing.T) {
	for name, refuser := range map[string]int{"the leader": 0, "a follower": 1} {
		t.Run(name, func(t *testing.T) {
			register := func(_ *fake.Member, server *grpc.Server) { pb.RegisterAuthServer(server, issuer{}) }
			simulateWith(t, fake.Config{Register: register}, func(r *rig) {
				r.cfg.Username, r.cfg.Password = "user", "password"
				r.connect()
				r.cluster.Members[refuser].SetHook(func(_ context.Context, c fake.Call) (any, error) {
					if c.Method == pb.Auth_Authenticate_FullMethodName {
						return c.Serve()
					}
					return nil, rpctypes.ErrGRPCInvalidAuthToken
				})
				for range 60 {
					r.read(time.Second)
					_, err := r.cli.Put(r.within(time.Second), "k", "v")
					r.must(err)
				}
				assert.LessOrEqual(r, r.cluster.Calls(pb.Auth_Authenticate_FullMethodName), 10, "logins for 3,000 calls in a minute")
			})
		})
	}
}

func TestCloseDoesNotWaitForALoggerThatBlocks(t *testing.T) {
	simulate(t, func(r *rig) {
		core, _ := observer.New(zap.InfoLevel)
		release := make(chan struct{})
		defer close(release)
		r.cfg.Logger = zap.New(core, zap.Hooks(func(zapcore.Entry) error { <-release; return nil }))
		r.connect()
		r.follower.SetFaults(fake.Down)
		r.read(time.Second)
		start := time.Now()
		r.must(r.cli.Close())
		assert.Less(r, time.Since(start), time.Second)
	})
}
