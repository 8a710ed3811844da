package fake

import (
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
)

// services are the handlers of one member.
type services struct {
	pb.UnimplementedKVServer
	pb.UnimplementedMaintenanceServer
	pb.UnimplementedClusterServer
	healthpb.UnimplementedHealthServer

	member *Member
	store  *Store
}

func (s *services) Txn(ctx context.Context, r *pb.TxnRequest) (*pb.TxnResponse, error) {
	await := s.member.AwaitStorage
	if slices.ContainsFunc(slices.Concat(r.Success, r.Failure), func(op *pb.RequestOp) bool { return !op.GetRequestRange().GetSerializable() }) {
		await = s.member.AwaitQuorum
	}
	if err := await(ctx); err != nil {
		return nil, err
	}
	before := s.store.Revision()
	resp, revision := s.store.apply(r)
	if revision != before {
		s.member.cluster.change(func() {}) // wakes the watches
	}
	resp.Header = s.member.Header(revision)
	return resp, nil
}

// single runs one operation as a transaction of its own.
func (s *services) single(ctx context.Context, op *pb.RequestOp) (*pb.ResponseOp, *pb.ResponseHeader, error) {
	resp, err := s.Txn(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{op}})
	if err != nil {
		return nil, nil, err
	}
	return resp.Responses[0], resp.Header, nil
}

func (s *services) Range(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	op, header, err := s.single(ctx, &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}})
	if err == nil {
		op.GetResponseRange().Header = header
	}
	return op.GetResponseRange(), err
}

func (s *services) Put(ctx context.Context, r *pb.PutRequest) (*pb.PutResponse, error) {
	op, header, err := s.single(ctx, &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: r}})
	if err == nil {
		op.GetResponsePut().Header = header
	}
	return op.GetResponsePut(), err
}

func (s *services) DeleteRange(ctx context.Context, r *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	op, header, err := s.single(ctx, &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: r}})
	if err == nil {
		op.GetResponseDeleteRange().Header = header
	}
	return op.GetResponseDeleteRange(), err
}

func (s *services) Status(ctx context.Context, _ *pb.StatusRequest) (*pb.StatusResponse, error) {
	if err := s.member.AwaitStorage(ctx); err != nil {
		return nil, err
	}
	header := s.member.Header(s.store.Revision())
	return &pb.StatusResponse{
		Header: header, Version: version.Version, RaftTerm: header.RaftTerm,
		Leader: s.member.Leader(), IsLearner: s.member.Has(Learner),
	}, nil
}

func (s *services) MemberList(ctx context.Context, r *pb.MemberListRequest) (*pb.MemberListResponse, error) {
	if r.Linearizable {
		if err := s.member.AwaitQuorum(ctx); err != nil {
			return nil, err
		}
	}
	resp := &pb.MemberListResponse{Header: s.member.Header(0)}
	members := s.member.cluster.Members
	s.member.cluster.mu.Lock()
	if s.member.wiped {
		members = []*Member{s.member}
	}
	s.member.cluster.mu.Unlock()
	for _, m := range members {
		resp.Members = append(resp.Members, &pb.Member{ID: m.ID, Name: m.Name, ClientURLs: []string{"http://" + m.Endpoint}, IsLearner: m.Has(Learner)})
	}
	return resp, nil
}

func (s *services) Check(context.Context, *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	if s.member.Has(NotServing) {
		return &healthpb.HealthCheckResponse{Status: healthpb.HealthCheckResponse_NOT_SERVING}, nil
	}
	return &healthpb.HealthCheckResponse{Status: healthpb.HealthCheckResponse_SERVING}, nil
}
