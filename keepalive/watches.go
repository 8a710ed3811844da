package keepalive

import (
	"maps"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"
)

// noWatch is the watch ID of a refusal, and of progress that concerns the whole stream.
const noWatch = -1

// watchSet is the watch protocol with no clock and no I/O. It stands between one
// caller's stream and a succession of attempts, and knows where each watch has got to.
type watchSet struct {
	outbox[pb.WatchRequest, pb.WatchResponse]
	progress progress

	// watches holds, by the caller's ID, every watch that the caller knows of.
	watches map[int64]*watch
	nextID  int64
	// awaiting lists the creates that the attempt has yet to answer, in the order of its
	// answers, and between them the cancels that may refer to one.
	awaiting []step
	// unasked lists those of the creates that have yet to be sent, and asked counts the rest.
	unasked []*watch
	asked   int
	// lastID is the latest ID proposed on this attempt.
	lastID int64
	// ordered is set once the attempt's server has taken a proposed ID. Until then creates go one
	// at a time: etcd's proxy ignores the IDs, and answers out of order.
	ordered bool
	// reordered is set for good if a server took the IDs and still broke the order.
	reordered bool
	// live holds the watches that run on this attempt, by the server's ID.
	live map[int64]*watch

	server serverTraits
	// latest has the highest revision and term seen on any attempt; floor is that
	// revision as it stood when this attempt began.
	latest *pb.ResponseHeader
	floor  int64
	// lastEvent is the latest event that the caller has had.
	lastEvent lastEvent
	// breakOnRefusal ends the stream when a resumed watch is refused. See [ForClientv3].
	breakOnRefusal bool
	// askForFragments is set if a whole batch of events could exceed the size limit for one message.
	// Otherwise they are not worth etcd's work, which grows with the square of the events.
	askForFragments bool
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
	// proposedID is the ID in the latest create that was sent.
	proposedID int64

	placement
}

// placement is a watch's state on the present attempt.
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

func newWatchSet(breakOnRefusal bool) *watchSet {
	return &watchSet{watches: map[int64]*watch{}, live: map[int64]*watch{}, latest: &pb.ResponseHeader{}, breakOnRefusal: breakOnRefusal}
}

func (l *watchSet) request(req *pb.WatchRequest) {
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

// restart re-creates every watch on a new attempt.
func (l *watchSet) restart(server serverTraits) {
	earlier := l.awaiting
	l.toServer, l.awaiting, l.server, l.floor = nil, nil, server, l.latest.GetRevision()
	l.unasked, l.asked, l.lastID, l.ordered = nil, 0, 0, false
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

// place asks the attempt for a watch, as soon as its answer can be told from the others.
func (l *watchSet) place(w *watch) {
	w.placement = placement{}
	l.awaiting, l.unasked = append(l.awaiting, step{create: w}), append(l.unasked, w)
	l.ask()
}

func (l *watchSet) ask() {
	for len(l.unasked) > 0 && (l.ordered || l.asked == 0) {
		w := popFront(&l.unasked)
		l.asked++
		l.lastID++
		w.proposedID, w.asksBefore = l.lastID, l.progress.asks
		create := proto.CloneOf(w.request)
		create.WatchId, create.StartRevision = w.proposedID, w.next
		create.Fragment = create.GetFragment() || l.askForFragments
		if w.overlap && w.next > 1 {
			create.StartRevision--
		}
		l.toServer = append(l.toServer, &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}})
	}
}

func (l *watchSet) unplace(w *watch) {
	if w.placed {
		delete(l.live, w.serverID)
		l.cancelOnServer(w.serverID)
	}
	w.placement = placement{}
}

func (l *watchSet) cancelOnServer(id int64) {
	l.toServer = append(l.toServer, &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}}})
}

// cancel answers the caller at once, so that a break cannot lose the answer.
func (l *watchSet) cancel(id int64) {
	w := l.watches[id]
	if w == nil {
		return
	}
	w.over = true
	l.unplace(w)
	delete(l.watches, id)
	l.toCaller = append(l.toCaller, &pb.WatchResponse{Header: proto.CloneOf(l.latest), WatchId: id, Canceled: true})
}

func (l *watchSet) runCancels() {
	for len(l.awaiting) > 0 && l.awaiting[0].create == nil {
		l.cancel(popFront(&l.awaiting).cancel)
	}
}
