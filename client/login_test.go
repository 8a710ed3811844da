package client_test

import (
	"context"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/tests/fake"
)

const authenticate = pb.Auth_Authenticate_FullMethodName

// withLogins runs a scenario for clientv3 and for Outrigger, once each has logged in.
func withLogins(t *testing.T, cfg fake.Config, maxAttempts uint, scenario func(*rig)) {
	cfg.Register = func(m *fake.Member, server *grpc.Server) {
		pb.RegisterAuthServer(server, issuer{})
		fake.RegisterWatch(m, server)
	}
	for _, name := range []string{"clientv3", "Outrigger"} {
		t.Run(name, func(t *testing.T) {
			simulateWith(t, cfg, func(r *rig) {
				r.cfg.Username, r.cfg.Password, r.cfg.MaxUnaryRetries = "user", "password", maxAttempts
				if name == "Outrigger" {
					r.open()
				} else {
					cli, err := clientv3.New(r.cfg)
					r.must(err)
					defer cli.Close()
					r.cli = cli
				}
				time.Sleep(100 * time.Millisecond)
				scenario(r)
			})
		})
	}
}

// revokeTokens makes the members refuse every token until the next login. It returns a count of the refusals.
func (r *rig) revokeTokens() *atomic.Int64 {
	var renewed atomic.Value
	var refusals atomic.Int64
	r.cluster.SetHook(func(ctx context.Context, c fake.Call) (any, error) {
		if c.Method == authenticate {
			reply, err := c.Serve()
			if resp, ok := reply.(*pb.AuthenticateResponse); ok {
				renewed.Store(resp.GetToken())
			}
			return reply, err
		}
		if md, _ := metadata.FromIncomingContext(ctx); renewed.Load() != rpc.TokenIn(md) {
			refusals.Add(1)
			return nil, rpctypes.ErrGRPCInvalidAuthToken
		}
		return c.Serve()
	})
	return &refusals
}

func TestARefusedCallDoesNotWaitForTheProbesLogin(t *testing.T) {
	withLogins(t, fake.Config{}, 0, func(r *rig) {
		r.watch(r.Context())
		for range 10 {
			time.Sleep(time.Minute)
			refusals := r.revokeTokens()
			for start := time.Now(); refusals.Load() == 0 && time.Since(start) < time.Second; {
				time.Sleep(time.Millisecond)
			}
			_, err := r.cli.Get(r.within(20*time.Millisecond), "k")
			r.must(err)
		}
	})
}

func TestASecondOpinionOnATokenIsNotOneOfTheCallersAttempts(t *testing.T) {
	for _, maxAttempts := range []uint{1, 2} {
		withLogins(t, fake.Config{}, maxAttempts, func(r *rig) {
			r.revokeTokens()
			_, err := r.cli.Put(r.within(time.Second), "k", "v")
			if maxAttempts == 1 {
				assert.Equal(r, rpctypes.ErrInvalidAuthToken, err)
				_, err = r.cli.Put(r.within(time.Second), "k", "v")
			}
			r.must(err)
			assert.EqualValues(r, 1, r.cluster.Store.Version("k"))
		})
	}
}

// Logins within one second give the same JWT.
func TestAForbiddenObserveLogsInOnceThoughTheTokenStaysTheSame(t *testing.T) {
	endAtOnce := grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error { return nil })
	withLogins(t, fake.Config{ServerOptions: []grpc.ServerOption{endAtOnce}}, 0, func(r *rig) {
		r.cluster.SetHook(on(authenticate, func(context.Context, fake.Call) (any, error) {
			return &pb.AuthenticateResponse{Token: "the same"}, nil
		}))
		for range 2 {
			before := r.cluster.Calls(authenticate)
			stream, err := r.cli.ActiveConnection().NewStream(r.within(time.Minute), &grpc.StreamDesc{ServerStreams: true}, "/v3electionpb.Election/Observe")
			r.must(err)
			_ = stream.SendMsg(&emptypb.Empty{}) // RecvMsg reports the end
			assert.Equal(r, io.EOF, stream.RecvMsg(&emptypb.Empty{}))
			assert.Equal(r, 1, r.cluster.Calls(authenticate)-before)
		}
	})
}
