package keepalive

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/outrigger/outrigger/internal/release"
)

// progress is the watchSet's account of progress requests. etcd drops one silently
// whenever a watcher is catching up, so replies cannot be matched to requests.
type progress struct {
	// asks and answers count the requests and replies on this attempt.
	asks, answers int
	// owed is how many replies to pass on to the caller, and tries how often to ask again for them.
	owed, tries int
	// hidden is set while a request of the watchSet's own may be unanswered.
	hidden bool
}

// progressTries bounds the repeats of a caller's request that etcd keeps dropping.
const progressTries = 8

func (p *progress) restart() {
	*p = progress{owed: min(p.owed, 1), tries: progressTries}
}

func (l *watchSet) progressRequested() {
	p := &l.progress
	if len(l.watches) == 0 && len(l.awaiting) == 0 {
		return
	}
	if p.hidden {
		// The next reply may predate this request, so the caller needs the one after it too.
		p.owed, p.hidden = p.owed+1, false
	}
	p.owed, p.tries = p.owed+1, progressTries
	l.askProgress()
}

// retryProgress asks again for what the caller is owed.
func (l *watchSet) retryProgress() {
	if p := &l.progress; p.tries == 0 || l.server.proxy {
		p.owed = 0
	} else if p.owed > 0 {
		p.owed, p.tries = 1, p.tries-1
		l.askProgress()
	}
}

// refreshCursors keeps quiet watches ahead of compaction.
func (l *watchSet) refreshCursors() {
	if l.server.orderedProgress && !l.server.proxy && len(l.live) > 0 {
		l.progress.hidden = true
		l.askProgress()
	}
}

func (l *watchSet) askProgress() {
	if n := len(l.toServer); n > 0 && l.toServer[n-1].GetProgressRequest() != nil {
		l.progress.owed = min(l.progress.owed, 2) // one request, not yet sent, serves them all
		return
	}
	l.progress.asks++
	l.toServer = append(l.toServer, &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}})
}

// progressed takes a reply that speaks for every watcher which existed when its
// request was served. A "created" reply can overtake it, so a watch counts only if
// the reply is provably the younger.
func (l *watchSet) progressed(resp *pb.WatchResponse) {
	p, revision := &l.progress, resp.Header.Revision
	holdsForAll, ambiguous := true, false
	for _, w := range l.watches {
		if w.over {
			continue
		}
		covered := w.placed && (revision > w.createdAt || w.asksBefore <= p.answers)
		if covered && l.server.orderedProgress {
			w.advance(revision)
		}
		holdsForAll = holdsForAll && revision >= w.shown && (covered || revision < w.next)
		ambiguous = ambiguous || w.placed && !covered
	}
	p.answers++
	p.hidden = false
	switch {
	case p.owed == 0:
	case holdsForAll:
		p.owed--
		for _, w := range l.watches {
			w.shown = max(w.shown, revision)
		}
		l.toCaller = append(l.toCaller, resp)
	case ambiguous:
		l.askProgress() // each reply brings the count nearer to proof
	}
}

// serverTraits is what an attempt's server can be trusted with.
type serverTraits struct {
	// orderedProgress: a requested progress reply never overtakes events.
	orderedProgress bool
	// keepsCompactedDeletes: a watch from exactly the compacted revision sees a deletion at it.
	keepsCompactedDeletes bool
	// proxy: etcd's gRPC proxy logs an error for each progress request.
	proxy bool
}

// traitsOf reads a server version. A server that hides it is recent: only those
// restrict Status.
func traitsOf(version string) serverTraits {
	if version == "" {
		return serverTraits{orderedProgress: true, keepsCompactedDeletes: true}
	}
	return serverTraits{
		orderedProgress:       release.Has(version, "3.4.31", "3.5.13"),
		keepsCompactedDeletes: release.Has(version, "3.4.36", "3.5.18"),
	}
}
