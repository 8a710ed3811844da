package keepalive

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// reply takes a message from the attempt. An error other than [failover] ends the caller's stream.
func (l *watchSet) reply(resp *pb.WatchResponse) error {
	if resp.Header == nil {
		resp.Header = &pb.ResponseHeader{}
	}
	if !joinedByProxy(resp) {
		if err := l.note(resp.Header); err != nil {
			return err
		}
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

// joinedByProxy is true of the reply by which etcd's proxy joins a watch to another. Its revision
// is only the one that the watch asked to start from, and may lie in the future.
func joinedByProxy(resp *pb.WatchResponse) bool {
	return resp.GetCreated() && (resp.GetHeader().GetClusterId() == 0 || resp.GetHeader().GetRevision() == 0)
}

func (l *watchSet) note(h *pb.ResponseHeader) error {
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
func (l *watchSet) forgetHistory() {
	l.latest, l.floor, l.lastEvent = &pb.ResponseHeader{}, 0, lastEvent{}
}

func (l *watchSet) created(resp *pb.WatchResponse) error {
	if len(l.awaiting) == 0 {
		return nil
	}
	if l.ordered && !resp.GetCanceled() && resp.GetWatchId() != l.awaiting[0].create.proposedID {
		l.reordered = true
		return failover{}
	}
	w := popFront(&l.awaiting).create
	l.asked--
	defer l.ask()
	defer l.runCancels()
	if resp.GetCanceled() {
		return l.refused(w, resp)
	}
	l.ordered = resp.GetWatchId() == w.proposedID && !l.reordered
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
func (l *watchSet) announce(w *watch, resp *pb.WatchResponse) {
	w.id = w.request.GetWatchId()
	if w.id == 0 {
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

func (l *watchSet) refused(w *watch, resp *pb.WatchResponse) error {
	switch {
	case !w.announced:
		l.toCaller = append(l.toCaller, resp)
	case w.over:
	case l.breakOnRefusal:
		return status.Errorf(codes.Unavailable, "outrigger: etcd refused to resume a watch: %s", resp.GetCancelReason())
	default:
		resp.Created = false
		l.show(w, resp)
		delete(l.watches, w.id)
	}
	return nil
}

// ended handles a watch that the server has ended, as a rule for compaction.
func (l *watchSet) ended(w *watch, resp *pb.WatchResponse) {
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
func (l *watchSet) deliver(w *watch, last *pb.WatchResponse) {
	if len(w.fragments) > 0 && !w.request.GetFragment() {
		var events []*mvccpb.Event
		for _, piece := range w.fragments {
			events = append(events, piece.Events...)
		}
		last.Events, w.fragments = append(events, last.Events...), nil
	}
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
	fragmented := len(w.fragments) > 0
	w.fragments = nil
	if tail != nil {
		l.lastEvent.take(w.request, tail.Events, fragmented)
		tail.Fragment = false
		w.advance(tail.Events[len(tail.Events)-1].GetKv().GetModRevision())
	}
}

// show hands a message to the caller, with a revision that never goes back.
func (l *watchSet) show(w *watch, resp *pb.WatchResponse) {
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
