package keepalive

import (
	"maps"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// noWatch is the watch ID of a refusal, and of progress that concerns the whole stream.
const noWatch = -1

// ledger is the watch protocol with no clock and no I/O. It stands between one
// caller's stream and a succession of legs, and knows where each watch has got to.
type ledger struct {
	mailbox[pb.WatchRequest, pb.WatchResponse]
	progress progress

	// watches holds, by the caller's ID, every watch that the caller knows of.
	watches map[int64]*watch
	nextID  int64
	// awaiting lists the creates that the leg has yet to answer, in the order of its
	// answers, and between them the cancels that may refer to one.
	awaiting []step
	// live holds the watches that run on this leg, by the server's ID.
	live map[int64]*watch

	server serverTraits
	// latest has the highest revision and term seen on any leg; floor is that
	// revision as it stood when this leg began.
	latest *pb.ResponseHeader
	floor  int64
	// handBack ends the stream when a resumed watch is refused. See [Config].
	handBack bool
}

type step struct {
	create *watch
	cancel int64
}

type watch struct {
	request *pb.WatchCreateRequest
	// announced is set, and id valid, once the caller has had the "created" reply.
	announced bool
	id        int64
	// over watches are cancelled or compacted, and are not resumed.
	over bool

	// next is the cursor: the first revision that the caller has not had. It is 0
	// for a watch from "now" until that is announced.
	next int64
	// overlap makes the watch resume one revision early. One that starts above the
	// member's revision would mute all progress on the stream until the next write.
	overlap bool
	// shown is the highest revision in a header that the caller has had for this watch.
	shown int64

	placement
}

// placement is a watch's state on the present leg.
type placement struct {
	placed   bool
	serverID int64
	// createdAt is the revision in the "created" reply, and asksBefore the number of
	// progress requests that preceded the create.
	createdAt  int64
	asksBefore int
	// fragments are held until the last has come, so that a break never splits a revision.
	fragments []*pb.WatchResponse
}

func newLedger(handBack bool) *ledger {
	return &ledger{watches: map[int64]*watch{}, live: map[int64]*watch{}, latest: &pb.ResponseHeader{}, handBack: handBack}
}

func (l *ledger) request(req *pb.WatchRequest) {
	switch {
	case req.GetCreateRequest() != nil:
		create := proto.CloneOf(req.GetCreateRequest())
		l.place(&watch{request: create, next: create.GetStartRevision()})
	case req.GetCancelRequest() != nil:
		if id := req.GetCancelRequest().GetWatchId(); l.watches[id] != nil {
			l.cancel(id)
		} else if len(l.awaiting) > 0 {
			l.awaiting = append(l.awaiting, step{cancel: id})
		}
	case req.GetProgressRequest() != nil:
		l.progressRequested()
	}
}

// restart re-creates every watch on a new leg.
func (l *ledger) restart(server serverTraits) {
	earlier := l.awaiting
	l.toServer, l.awaiting, l.server, l.floor = nil, nil, server, l.latest.GetRevision()
	clear(l.live)
	l.progress.restart()
	for _, id := range slices.Sorted(maps.Keys(l.watches)) {
		if w := l.watches[id]; !w.over {
			l.place(w)
		}
	}
	for _, s := range earlier {
		switch {
		case s.create == nil:
			l.awaiting = append(l.awaiting, s)
		case !s.create.announced:
			l.place(s.create)
		}
	}
	l.runCancels()
}

// place asks the leg for a watch. The server chooses its own ID, as etcd's proxy would anyway.
func (l *ledger) place(w *watch) {
	create := proto.CloneOf(w.request)
	create.WatchId, create.StartRevision = 0, w.next
	if w.overlap && w.next > 1 {
		create.StartRevision--
	}
	w.placement = placement{asksBefore: l.progress.asks}
	l.awaiting = append(l.awaiting, step{create: w})
	l.toServer = append(l.toServer, &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}})
}

func (l *ledger) unplace(w *watch) {
	if w.placed {
		delete(l.live, w.serverID)
		l.cancelOnServer(w.serverID)
	}
	w.placement = placement{}
}

func (l *ledger) cancelOnServer(id int64) {
	l.toServer = append(l.toServer, &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}}})
}

// cancel answers the caller at once, so that a break cannot lose the answer.
func (l *ledger) cancel(id int64) {
	w := l.watches[id]
	if w == nil {
		return
	}
	w.over = true
	l.unplace(w)
	delete(l.watches, id)
	l.toCaller = append(l.toCaller, &pb.WatchResponse{Header: proto.CloneOf(l.latest), WatchId: id, Canceled: true})
}

func (l *ledger) runCancels() {
	for len(l.awaiting) > 0 && l.awaiting[0].create == nil {
		l.cancel(popFront(&l.awaiting).cancel)
	}
}

// reply takes a message from the leg. An error ends the caller's stream.
func (l *ledger) reply(resp *pb.WatchResponse) error {
	if resp.Header == nil {
		resp.Header = &pb.ResponseHeader{}
	}
	if err := l.note(resp.Header); err != nil {
		return err
	}
	w := l.live[resp.GetWatchId()]
	switch {
	case resp.GetCreated():
		return l.created(resp)
	case resp.GetWatchId() == noWatch:
		l.progressed(resp)
	case w == nil:
	case resp.GetCanceled() || resp.GetCompactRevision() != 0:
		l.ended(w, resp)
	case resp.GetFragment():
		w.fragments = append(w.fragments, resp)
	case len(resp.GetEvents()) > 0:
		l.deliver(w, resp)
	default:
		w.advance(resp.Header.Revision)
		if resp.Header.Revision >= w.shown {
			l.show(w, resp)
		}
	}
	return nil
}

func (l *ledger) note(h *pb.ResponseHeader) error {
	if h.GetClusterId() != 0 {
		if l.latest.ClusterId != 0 && h.GetClusterId() != l.latest.ClusterId && len(l.watches) > 0 {
			return ErrClusterChanged
		}
		if h.GetClusterId() != l.latest.ClusterId && l.latest.ClusterId != 0 {
			l.forgetHistory()
		}
		l.latest.ClusterId, l.latest.MemberId = h.GetClusterId(), h.GetMemberId()
	}
	l.latest.Revision = max(l.latest.Revision, h.GetRevision())
	l.latest.RaftTerm = max(l.latest.RaftTerm, h.GetRaftTerm())
	return nil
}

// forgetHistory lets a stream that has no watch carry on in a new history.
func (l *ledger) forgetHistory() { l.latest, l.floor = &pb.ResponseHeader{}, 0 }

func (l *ledger) created(resp *pb.WatchResponse) error {
	if len(l.awaiting) == 0 {
		return nil
	}
	w := popFront(&l.awaiting).create
	defer l.runCancels()
	if resp.GetCanceled() {
		return l.refused(w, resp)
	}
	w.placed, w.serverID, w.createdAt = true, resp.GetWatchId(), resp.Header.Revision
	l.live[w.serverID] = w
	switch {
	case w.over:
		l.unplace(w)
	case !w.announced:
		l.announce(w, resp)
	}
	return nil
}

// announce gives out IDs by etcd's rules.
func (l *ledger) announce(w *watch, resp *pb.WatchResponse) {
	if w.id = w.request.GetWatchId(); w.id == 0 {
		for l.watches[l.nextID] != nil {
			l.nextID++
		}
		w.id = l.nextID
		l.nextID++
	} else if l.watches[w.id] != nil {
		l.unplace(w)
		resp.WatchId, resp.Canceled, resp.CancelReason = noWatch, true, "mvcc: duplicate watch ID provided on the WatchStream"
		l.toCaller = append(l.toCaller, resp)
		return
	}
	w.announced, w.shown = true, l.floor
	l.watches[w.id] = w
	l.show(w, resp)
	if w.next == 0 {
		w.advance(w.shown) // "now" is exactly the revision that the caller is told
	}
}

func (l *ledger) refused(w *watch, resp *pb.WatchResponse) error {
	switch {
	case !w.announced:
		l.toCaller = append(l.toCaller, resp)
	case w.over:
	case l.handBack:
		return status.Errorf(codes.Unavailable, "outrigger: etcd refused to resume a watch: %s", resp.GetCancelReason())
	default:
		resp.Created = false
		l.show(w, resp)
		delete(l.watches, w.id)
	}
	return nil
}

// ended handles a watch that the server has ended, as a rule for compaction.
func (l *ledger) ended(w *watch, resp *pb.WatchResponse) {
	l.unplace(w) // etcd keeps a compacted watcher, and it mutes all progress
	// If only what the caller has had is compacted, nothing is missing. But at exactly
	// the cursor, old servers have lost deletions, and all have lost previous values.
	compacted := resp.GetCompactRevision()
	if compacted != 0 && compacted < w.next {
		l.place(w)
		return
	}
	if compacted == w.next && w.overlap && l.server.keepsCompactedDeletes && !w.request.GetPrevKv() {
		w.overlap = false
		l.place(w)
		return
	}
	w.over, resp.WatchId = true, w.id
	l.toCaller = append(l.toCaller, resp)
}

// deliver passes on a whole batch, less what the caller has had.
func (l *ledger) deliver(w *watch, last *pb.WatchResponse) {
	var tail *pb.WatchResponse
	from := w.next
	for i := 0; i <= len(w.fragments); i++ {
		piece := last
		if i < len(w.fragments) {
			piece = w.fragments[i]
		}
		piece.Events = slices.DeleteFunc(piece.Events, func(e *mvccpb.Event) bool { return e.GetKv().GetModRevision() < from })
		if len(piece.Events) > 0 {
			tail = piece
			l.show(w, piece)
		}
	}
	w.fragments = nil
	if tail != nil {
		tail.Fragment = false
		w.advance(tail.Events[len(tail.Events)-1].GetKv().GetModRevision())
	}
}

// show hands a message to the caller, with a revision that never goes back.
func (l *ledger) show(w *watch, resp *pb.WatchResponse) {
	w.shown = max(w.shown, resp.Header.Revision)
	resp.WatchId, resp.Header.Revision = w.id, w.shown
	l.toCaller = append(l.toCaller, resp)
}

// advance records that the caller has had everything up to and including revision.
func (w *watch) advance(revision int64) {
	if revision >= w.next && revision > 0 {
		w.next, w.overlap = revision+1, true
	}
}
