package proxy

import (
	"context"
	"errors"
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/internal/channel"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/retry"
)

var errDraining = status.Error(codes.Unavailable, "outrigger: the proxy is shutting down")

// admit counts a call in. The caller must count it out whatever the result.
func (p *Proxy) admit() error {
	if p.open.Add(1) > int64(p.cfg.MaxStreams) {
		return status.Errorf(codes.ResourceExhausted, "outrigger: not applied: the proxy has %d calls and streams open, its --max-streams", p.cfg.MaxStreams)
	}
	return nil
}

// onBehalf carries the headers that etcd reads, and keeps the proxy's own login out of the call.
func onBehalf(ctx context.Context) context.Context {
	md := metadata.MD{}
	for _, key := range []string{
		rpctypes.TokenFieldNameGRPC, rpctypes.TokenFieldNameSwagger, rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataClientAPIVersionKey,
	} {
		if values := metadata.ValueFromIncomingContext(ctx, key); values != nil {
			md[key] = values
		}
	}
	return channel.WithoutLogin(metadata.NewOutgoingContext(ctx, md))
}

func (r *route) forwardCall(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) { //nolint:revive // gRPC's signature
	defer r.open.Add(-1)
	if err := r.admit(); err != nil {
		return nil, err
	}
	req, reply := r.request.New().Interface(), r.reply.New().Interface()
	if err := decode(req); err != nil {
		return nil, err
	}
	if r.Kind == rpc.MemberWrite && len(client.Health(r.upstream).Members) > 1 {
		return nil, status.Error(codes.FailedPrecondition, "outrigger: not applied: the proxy will not choose a member to defragment; connect to the member itself")
	}
	if err := r.upstream.ActiveConnection().Invoke(onBehalf(ctx), r.Name, req, reply, r.opts...); err != nil {
		return nil, r.unrepeatable(req, err)
	}
	if list, ok := reply.(*pb.MemberListResponse); ok {
		for _, m := range list.GetMembers() {
			if len(m.GetClientURLs()) > 0 {
				m.ClientURLs = []string{r.cfg.AdvertiseURL}
			}
		}
	}
	return reply, nil
}

// unrepeatable changes the code of an unknown write if clientv3 would send it again on that code.
func (r *route) unrepeatable(req any, err error) error {
	s := status.Convert(err)
	plan := rpc.PlanFor(r.Name, req)
	repeats := s.Code() == codes.Canceled || s.Code() == codes.DeadlineExceeded || s.Code() == codes.Unavailable && plan.Method.Has(rpc.RetriedByClientv3)
	if repeats && !plan.Repeatable() && retry.OutcomeOf(err) != retry.NotApplied {
		return status.Error(codes.Unknown, s.Message())
	}
	return err
}

func (r *route) forwardStream(_ any, down grpc.ServerStream) error {
	defer r.open.Add(-1)
	if err := r.admit(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(onBehalf(down.Context()))
	defer cancel(nil)
	if !r.Has(rpc.Finite) {
		defer context.AfterFunc(r.serving, func() { cancel(errDraining) })()
	}
	up, err := r.upstream.ActiveConnection().NewStream(ctx, &r.desc, r.Name, r.opts...)
	switch {
	case err != nil:
	case r.desc.ClientStreams:
		// It ends when this handler returns, which fails its RecvMsg.
		go func() {
			if err := r.passRequests(down, up); err != nil {
				cancel(err)
			}
		}()
	default:
		err = r.passRequests(down, up)
	}
	for err == nil {
		reply := r.reply.New().Interface()
		if err = up.RecvMsg(reply); err == nil {
			err = down.SendMsg(reply)
		}
	}
	if cause := context.Cause(ctx); cause != nil && down.Context().Err() == nil {
		return cause
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func (r *route) passRequests(down grpc.ServerStream, up grpc.ClientStream) error {
	for more := true; more; more = r.desc.ClientStreams {
		req := r.request.New().Interface()
		if err := down.RecvMsg(req); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		if err := up.SendMsg(req); errors.Is(err, io.EOF) {
			return nil // the cause comes with the replies
		} else if err != nil {
			return err
		}
	}
	return up.CloseSend()
}
