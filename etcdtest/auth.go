package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
)

// The credentials that [Cluster.EnableAuth] gives to root.
const (
	RootUser     = "root"
	RootPassword = "root-password"
)

func (c *Cluster) jwtKeyFile() string { return filepath.Join(c.workspace.dir, "jwt.key") }

// EnableAuth creates root and turns authentication on. The cluster's methods
// and its Admin client keep working.
func (c *Cluster) EnableAuth(ctx context.Context) error {
	leader, err := c.Leader(ctx)
	if err != nil {
		return err
	}
	auth := pb.NewAuthClient(leader.conn)
	if err := addUserWithRole(ctx, auth, RootUser, RootPassword); err != nil {
		return fmt.Errorf("enable auth: %w", err)
	}
	if _, err := auth.AuthEnable(ctx, &pb.AuthEnableRequest{}); err != nil {
		return fmt.Errorf("enable auth: %w", err)
	}
	if err := c.logIn(ctx, leader.conn); err != nil {
		return fmt.Errorf("enable auth: %w", err)
	}
	return c.WaitHealthy(ctx) // so that every member has applied the change
}

// AddUser creates a user, with a role of the same name, who may read and write
// the keys under prefix. With an empty prefix the user may touch no key.
func (c *Cluster) AddUser(ctx context.Context, name, password, prefix string) error {
	leader, err := c.Leader(ctx)
	if err != nil {
		return err
	}
	auth := pb.NewAuthClient(leader.conn)
	if err = addUserWithRole(ctx, auth, name, password); err == nil && prefix != "" {
		_, err = auth.RoleGrantPermission(ctx, &pb.AuthRoleGrantPermissionRequest{Name: name, Perm: &authpb.Permission{
			PermType: clientv3.PermReadWrite,
			Key:      []byte(prefix),
			RangeEnd: []byte(clientv3.GetPrefixRangeEnd(prefix)),
		}})
	}
	if err != nil {
		return fmt.Errorf("add user %q: %w", name, err)
	}
	return nil
}

func addUserWithRole(ctx context.Context, auth pb.AuthClient, name, password string) error {
	if _, err := auth.UserAdd(ctx, &pb.AuthUserAddRequest{Name: name, Password: password, Options: &authpb.UserAddOptions{}}); err != nil {
		return err
	}
	if _, err := auth.RoleAdd(ctx, &pb.AuthRoleAddRequest{Name: name}); err != nil {
		return err
	}
	_, err := auth.UserGrantRole(ctx, &pb.AuthUserGrantRoleRequest{User: name, Role: name})
	return err
}

// dial prepares a connection on which calls act as root.
func (c *Cluster) dial(to port) (*grpc.ClientConn, error) {
	creds := insecure.NewCredentials()
	if cfg := c.ClientTLS(); cfg != nil {
		creds = credentials.NewTLS(cfg)
	}
	return grpc.NewClient("passthrough:///"+to.addr(),
		grpc.WithTransportCredentials(creds), grpc.WithUnaryInterceptor(c.asRoot), reconnectQuickly())
}

func reconnectQuickly() grpc.DialOption {
	return grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: pollInterval, Multiplier: 1.6, MaxDelay: 100 * time.Millisecond},
		MinConnectTimeout: 20 * time.Second,
	})
}

// asRoot attaches root's token, and renews it when the member rejects it.
func (c *Cluster) asRoot(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if c.token.Load() == nil || method == pb.Auth_Authenticate_FullMethodName {
		return invoke(ctx, method, req, reply, conn, opts...)
	}
	call := func() error {
		return invoke(metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, *c.token.Load()), method, req, reply, conn, opts...)
	}
	err := call()
	if cause := rpctypes.Error(err); !errors.Is(cause, rpctypes.ErrInvalidAuthToken) && !errors.Is(cause, rpctypes.ErrAuthOldRevision) {
		return err
	}
	// A learner refuses to log anyone in, but accepts a token made elsewhere.
	if c.logIn(ctx, conn) != nil {
		resp, err := c.admin.Authenticate(ctx, RootUser, RootPassword)
		if err != nil {
			return err
		}
		c.token.Store(&resp.Token)
	}
	return call()
}

func (c *Cluster) logIn(ctx context.Context, conn *grpc.ClientConn) error {
	resp, err := pb.NewAuthClient(conn).Authenticate(ctx, &pb.AuthenticateRequest{Name: RootUser, Password: RootPassword})
	if err == nil {
		c.token.Store(&resp.Token)
	}
	return err
}
