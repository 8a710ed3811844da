package keepalive

import (
	"bytes"
	"math/rand/v2"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"
)

// history is a cluster's events, by revision. Revision 1 has none.
type history struct {
	revisions [][]*mvccpb.Event
	compacted int64
}

func (h *history) head() int64 { return int64(len(h.revisions)) - 1 }

func (h *history) write(random *rand.Rand) {
	var events []*mvccpb.Event
	for _, key := range random.Perm(4)[:1+random.IntN(3)] {
		kv := &mvccpb.KeyValue{Key: []byte{'a' + byte(key)}, ModRevision: h.head() + 1}
		events = append(events, &mvccpb.Event{Type: mvccpb.Event_EventType(random.IntN(2)), Kv: kv})
	}
	h.revisions = append(h.revisions, events)
}

// matching returns what a watch is owed in the revisions from first to last.
func (h *history) matching(r *pb.WatchCreateRequest, first, last int64) (events []*mvccpb.Event) {
	for revision := first; revision <= min(last, h.head()); revision++ {
		for _, e := range h.revisions[revision] {
			key := e.Kv.Key
			inRange := bytes.Equal(key, r.Key) || bytes.Compare(key, r.Key) > 0 && bytes.Compare(key, r.RangeEnd) < 0
			if inRange && (len(r.Filters) == 0 || e.Type != mvccpb.Event_DELETE) {
				events = append(events, proto.CloneOf(e))
			}
		}
	}
	return events
}

// modelServer is etcd's side of one watch stream, with each of its goroutines as a
// step that the test may take in any order.
type modelServer struct {
	history *history
	random  *rand.Rand
	// applied is the member's revision, which may lag.
	applied int64
	// recklessProgress answers progress requests at once, as servers before 3.4.25 and 3.5.8 do.
	recklessProgress bool
	// ignoresIDs and reorders are what etcd's proxy does with creates.
	ignoresIDs, reorders bool

	inbox    []*pb.WatchRequest
	watchers []*modelWatcher
	nextID   int64
	// control and data are the two queues that race each other to the wire.
	control, data, wire []*pb.WatchResponse
	// early holds data that came before its watcher's "created" reply was sent.
	early     map[int64][]*pb.WatchResponse
	announced map[int64]bool
}

type modelWatcher struct {
	id        int64
	request   *pb.WatchCreateRequest
	next      int64
	compacted bool
}

func (s *modelServer) header() *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: 1, Revision: s.applied}
}

func (s *modelServer) apply() { s.applied = min(s.applied+1, s.history.head()) }

func (s *modelServer) receive() {
	if len(s.inbox) == 0 {
		return
	}
	switch req := popFront(&s.inbox); {
	case req.GetCreateRequest() != nil:
		s.create(req.GetCreateRequest())
	case req.GetCancelRequest() != nil:
		id := req.GetCancelRequest().GetWatchId()
		s.watchers = slices.DeleteFunc(s.watchers, func(w *modelWatcher) bool { return w.id == id })
		s.control = append(s.control, &pb.WatchResponse{Header: s.header(), WatchId: id, Canceled: true})
	case s.recklessProgress:
		s.control = append(s.control, &pb.WatchResponse{Header: s.header(), WatchId: noWatch})
	case len(s.watchers) > 0 && !slices.ContainsFunc(s.watchers, func(w *modelWatcher) bool { return !s.synced(w) }):
		s.data = append(s.data, &pb.WatchResponse{Header: s.header(), WatchId: noWatch})
	}
}

func (s *modelServer) synced(w *modelWatcher) bool {
	return !w.compacted && w.next > s.applied && w.request.StartRevision <= s.applied
}

func (s *modelServer) create(r *pb.WatchCreateRequest) {
	if r.StartRevision < 0 {
		s.control = append(s.control, &pb.WatchResponse{Header: s.header(), WatchId: noWatch, Created: true, Canceled: true, CancelReason: "refused"})
		return
	}
	w := &modelWatcher{id: s.nextID, request: r, next: r.StartRevision}
	if !s.ignoresIDs && r.WatchId != 0 {
		w.id = r.WatchId
	}
	if s.nextID++; w.next == 0 {
		w.next = s.applied + 1
	}
	s.watchers = append(s.watchers, w)
	if s.random.IntN(3) == 0 {
		s.apply() // the header is read after the watcher is registered
	}
	s.control = append(s.control, &pb.WatchResponse{Header: s.header(), WatchId: w.id, Created: true})
}

// notify serves one watcher a batch, which may stop short of the member's revision.
func (s *modelServer) notify() {
	if len(s.watchers) == 0 {
		return
	}
	w := s.watchers[s.random.IntN(len(s.watchers))]
	switch {
	case w.compacted:
	case w.next < s.history.compacted && s.applied >= s.history.compacted:
		w.compacted = true
		s.data = append(s.data, &pb.WatchResponse{Header: &pb.ResponseHeader{ClusterId: 1}, WatchId: w.id, Canceled: true, CompactRevision: s.history.compacted})
	case w.next <= s.applied:
		last := min(w.next+s.random.Int64N(3), s.applied)
		events := s.history.matching(w.request, w.next, last)
		w.next = last + 1
		for len(events) > 0 {
			n := len(events)
			if w.request.Fragment {
				n = 1 + s.random.IntN(n)
			}
			s.data = append(s.data, &pb.WatchResponse{Header: s.header(), WatchId: w.id, Events: events[:n:n], Fragment: n < len(events)})
			events = events[n:]
		}
	case w.request.ProgressNotify && s.synced(w) && s.random.IntN(4) == 0:
		s.data = append(s.data, &pb.WatchResponse{Header: s.header(), WatchId: w.id})
	}
}

func (s *modelServer) sendControl() {
	if len(s.control) == 0 {
		return
	}
	if s.reorders && len(s.control) > 1 && s.control[0].Created && s.control[1].Created && s.random.IntN(2) == 0 {
		s.control[0], s.control[1] = s.control[1], s.control[0]
	}
	resp := popFront(&s.control)
	s.wire = append(s.wire, resp)
	if s.announced[resp.WatchId] = resp.Created; resp.Created {
		s.wire = append(s.wire, s.early[resp.WatchId]...)
	}
}

func (s *modelServer) sendData() {
	for more := len(s.data) > 0; more; {
		resp := popFront(&s.data)
		if more = resp.Fragment; resp.WatchId == noWatch || s.announced[resp.WatchId] {
			s.wire = append(s.wire, resp)
		} else {
			s.early[resp.WatchId] = append(s.early[resp.WatchId], resp)
		}
	}
}
