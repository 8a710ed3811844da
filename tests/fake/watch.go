package fake

import (
	"bytes"
	"cmp"
	"context"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
)

// RegisterWatch is a [Config.Register] that adds a small Watch service. It reports
// the puts of single keys, and ignores cancels, progress requests and all options
// but the start revision.
func RegisterWatch(m *Member, server *grpc.Server) {
	pb.RegisterWatchServer(server, watchService{member: m})
}

// Watches counts the watches that the member serves now.
func (m *Member) Watches() int { return int(m.watches.Load()) }

type watchService struct {
	pb.UnimplementedWatchServer
	member *Member
}

func (s watchService) Watch(stream pb.Watch_WatchServer) error {
	var sending sync.Mutex
	for id := int64(0); ; {
		req, err := stream.Recv()
		if err != nil {
			return err
		}
		if create := req.GetCreateRequest(); create != nil {
			watchID := id
			id++
			send := func(resp *pb.WatchResponse) {
				sending.Lock()
				defer sending.Unlock()
				resp.WatchId = watchID
				_ = stream.Send(resp) // Recv sees the error too
			}
			now := s.member.cluster.Store.Revision()
			send(&pb.WatchResponse{Header: s.member.Header(now), Created: true})
			go s.follow(stream.Context(), create.GetKey(), cmp.Or(create.GetStartRevision(), now+1), send)
		}
	}
}

// follow sends events for as long as the member applies them, until the stream ends.
func (s watchService) follow(ctx context.Context, key []byte, next int64, send func(*pb.WatchResponse)) {
	m, store := s.member, s.member.cluster.Store
	m.watches.Add(1)
	defer m.watches.Add(-1)
	for m.cluster.await(ctx.Done(), func() bool { return store.Revision() >= next }) && m.AwaitQuorum(ctx) == nil {
		events, revision := store.putsSince(key, next)
		if next = revision + 1; len(events) > 0 {
			send(&pb.WatchResponse{Header: m.Header(revision), Events: events})
		}
	}
}

func (s *Store) putsSince(key []byte, from int64) (events []*mvccpb.Event, revision int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, kv := range s.puts {
		if kv.ModRevision >= from && bytes.Equal(kv.Key, key) {
			events = append(events, &mvccpb.Event{Kv: kv})
		}
	}
	return events, s.revision
}
