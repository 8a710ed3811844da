package keepalive

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"
)

// world is a caller, a watchSet and a server that may be replaced between any two steps.
type world struct {
	t      *testing.T
	seed   uint64
	random *rand.Rand

	history  history
	watchSet *watchSet
	server   *modelServer
	// reckless makes every server of this world an old one.
	reckless bool
	// proxied makes every other one etcd's proxy.
	proxied bool

	// creates are the caller's requests that have had no reply, and seen its open watches.
	creates    []*pb.WatchCreateRequest
	seen       map[int64]*seenWatch
	cancelling map[int64]bool
	// asked and told count the caller's progress requests and the replies to them.
	asked, told int
}

// seenWatch is a watch as its caller knows it.
type seenWatch struct {
	request *pb.WatchCreateRequest
	// next is the first revision that no event has covered, and shown the last header's.
	next, shown int64
	partial     []*mvccpb.Event
	compacted   bool
}

func newWorld(t *testing.T, seed uint64) *world {
	w := &world{
		t: t, seed: seed, random: rand.New(rand.NewPCG(seed, 1)), watchSet: newWatchSet(false),
		history: history{revisions: make([][]*mvccpb.Event, 2)}, seen: map[int64]*seenWatch{}, cancelling: map[int64]bool{},
	}
	w.breakLeg()
	return w
}

func (w *world) check(ok bool, format string, args ...any) {
	if !ok {
		w.t.Fatalf("seed %d: %s", w.seed, fmt.Sprintf(format, args...))
	}
}

func (w *world) breakLeg() {
	w.server = &modelServer{
		history: &w.history, random: w.random, applied: max(1, w.history.head()-w.random.Int64N(5)), recklessProgress: w.reckless,
		early: map[int64][]*pb.WatchResponse{}, announced: map[int64]bool{},
	}
	if w.proxied && w.random.IntN(2) == 0 {
		w.server.ignoresIDs, w.server.reorders = true, true
	}
	w.watchSet.restart(serverTraits{orderedProgress: !w.reckless, keepsCompactedDeletes: !w.reckless})
}

func (w *world) create(r *pb.WatchCreateRequest) {
	w.creates = append(w.creates, r)
	w.watchSet.request(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: r}})
}

func (w *world) createAny() {
	r := &pb.WatchCreateRequest{Key: []byte{'a' + byte(w.random.IntN(4))}, Fragment: w.random.IntN(2) == 0, ProgressNotify: w.random.IntN(3) == 0}
	if w.random.IntN(2) == 0 {
		r.RangeEnd = []byte("z")
	}
	if w.random.IntN(2) == 0 {
		r.StartRevision = w.random.Int64N(w.history.head()+4) - 1
	}
	if w.random.IntN(4) == 0 {
		r.Filters = []pb.WatchCreateRequest_FilterType{pb.WatchCreateRequest_NODELETE}
	}
	if w.random.IntN(4) == 0 {
		r.WatchId = 1 + w.random.Int64N(6)
	}
	w.create(r)
}

func (w *world) cancel(id int64) {
	w.cancelling[id] = true
	w.watchSet.request(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}}})
}

func (w *world) askProgress() {
	w.asked++
	w.watchSet.request(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}})
}

// move advances one part of the system by one step.
func (w *world) move() {
	switch s := w.server; w.random.IntN(7) {
	case 0:
		s.apply()
	case 1:
		s.receive()
	case 2:
		s.notify()
	case 3:
		s.sendControl()
	case 4:
		s.sendData()
	case 5:
		if len(w.watchSet.toServer) > 0 {
			s.inbox = append(s.inbox, popFront(&w.watchSet.toServer))
		}
	case 6:
		if len(s.wire) > 0 {
			require.NoError(w.t, w.watchSet.reply(popFront(&s.wire)))
		}
	}
	for len(w.watchSet.toCaller) > 0 {
		w.observe(popFront(&w.watchSet.toCaller))
	}
	for id, seen := range w.seen {
		w.check(len(seen.partial) == 0, "watch %d got part of a batch", id)
	}
}

func (w *world) notify() {
	for range 4000 {
		w.move()
	}
}

// observe holds each message to the guarantees.
func (w *world) observe(resp *pb.WatchResponse) {
	revision, seen := resp.Header.Revision, w.seen[resp.WatchId]
	switch {
	case resp.Created:
		w.check(len(w.creates) > 0, "a second created reply")
		r := popFront(&w.creates)
		w.check(resp.Canceled == (r.StartRevision < 0 || r.WatchId != 0 && w.seen[r.WatchId] != nil), "wrong verdict on %v: %v", r, resp)
		if !resp.Canceled {
			w.check(seen == nil && (r.WatchId == 0 || r.WatchId == resp.WatchId), "wrong ID for %v: %v", r, resp)
			w.seen[resp.WatchId] = &seenWatch{request: r, next: r.StartRevision, shown: revision}
			if r.StartRevision == 0 {
				w.seen[resp.WatchId].next = revision + 1
			}
		}
	case resp.WatchId == noWatch:
		w.told++
		w.check(w.asked > 0, "progress that nobody asked for")
		for _, seen := range w.seen {
			if !seen.compacted {
				w.observeProgress(seen, revision, !w.reckless)
			}
		}
	case seen == nil || seen.compacted && !resp.Canceled:
		w.check(false, "a message for no watch: %v", resp)
	case resp.CompactRevision != 0:
		w.check(seen.next < resp.CompactRevision || w.reckless && seen.next == resp.CompactRevision, "a watch at %d was ended by a compaction at %d", seen.next, resp.CompactRevision)
		seen.compacted = true
	case resp.Canceled:
		w.check(w.cancelling[resp.WatchId], "a cancel that nobody asked for")
		delete(w.seen, resp.WatchId)
	case len(resp.Events) == 0:
		w.check(seen.request.ProgressNotify, "progress that nobody asked for")
		w.observeProgress(seen, revision, true)
	default:
		w.check(revision >= seen.shown, "the header went back from %d to %d", seen.shown, revision)
		seen.shown, seen.partial = revision, append(seen.partial, resp.Events...)
		if !resp.Fragment {
			last := seen.partial[len(seen.partial)-1].Kv.ModRevision
			want := w.history.matching(seen.request, seen.next, last)
			w.check(slices.EqualFunc(want, seen.partial, func(a, b *mvccpb.Event) bool { return proto.Equal(a, b) }), "got %v, want %v", seen.partial, want)
			seen.next, seen.partial = last+1, nil
		}
	}
}

func (w *world) observeProgress(seen *seenWatch, revision int64, trusted bool) {
	w.check(revision >= seen.shown, "progress went back from %d to %d", seen.shown, revision)
	seen.shown = revision
	if trusted {
		w.check(len(w.history.matching(seen.request, seen.next, revision)) == 0, "progress to %d overtook events from %d", revision, seen.next)
		seen.next = max(seen.next, revision+1)
	}
}

func TestCallerSeesOneUnbrokenStream(t *testing.T) {
	for seed := range uint64(1500) {
		w := newWorld(t, seed)
		w.reckless, w.proxied = seed%5 == 0, seed%3 == 0
		w.breakLeg()
		breakOdds := 1 + int(seed%7)*3
		for range 2000 {
			switch n := w.random.IntN(1000); {
			case n < breakOdds:
				w.breakLeg()
			case n < 20:
			case n < 40:
				w.history.write(w.random)
			case n < 47 && len(w.seen)+len(w.creates) < 6:
				w.createAny()
			case n < 50:
				w.cancel(w.random.Int64N(8))
			case n < 58:
				w.askProgress()
			case n < 66:
				w.watchSet.refreshCursors()
			case n < 70:
				w.watchSet.retryProgress()
			case n < 71 && seed%2 == 0:
				w.history.compacted = max(w.history.compacted, w.history.head()-w.random.Int64N(6))
			default:
				w.move()
			}
		}
		w.notify()
		w.notify()
		w.check(len(w.creates) == 0, "%d creates got no reply", len(w.creates))
		running := 0
		for _, id := range slices.Sorted(maps.Keys(w.seen)) {
			if seen := w.seen[id]; !seen.compacted {
				running++
				w.check(len(w.history.matching(seen.request, seen.next, w.history.head())) == 0, "watch %d lost events from %d", id, seen.next)
			}
		}
		w.check(len(w.server.watchers) == running, "the server holds %d watchers for %d watches", len(w.server.watchers), running)
	}
}

func TestRefreshedCursorOutlivesACompactionUnseen(t *testing.T) {
	for _, refresh := range []bool{true, false} {
		w := newWorld(t, 1)
		w.create(&pb.WatchCreateRequest{Key: []byte("quiet")})
		w.notify()
		for range 10 {
			w.history.write(w.random)
		}
		w.notify()
		if refresh {
			w.watchSet.refreshCursors()
		}
		w.notify()
		w.history.write(w.random)
		w.history.compacted = w.history.head()
		w.breakLeg()
		w.notify()
		assert.Equal(t, !refresh, w.seen[0].compacted)
		assert.Zero(t, w.told)
	}
}

func TestProgressIsAnsweredOnAnIdleClusterAfterABreak(t *testing.T) {
	w := newWorld(t, 1)
	w.history.write(w.random)
	w.notify()
	w.create(&pb.WatchCreateRequest{Key: []byte("a")})
	w.notify()
	w.askProgress()
	w.breakLeg()
	for range 3 {
		w.notify()
		w.watchSet.retryProgress()
	}
	assert.Equal(t, 1, w.told)
}

func TestCancelWaitsForTheCreateThatItNames(t *testing.T) {
	w := newWorld(t, 1)
	w.create(&pb.WatchCreateRequest{Key: []byte("a"), WatchId: 7})
	w.cancel(7)
	w.create(&pb.WatchCreateRequest{Key: []byte("b"), WatchId: 7})
	w.breakLeg()
	w.notify()
	require.Len(t, w.seen, 1)
	assert.Equal(t, "b", string(w.seen[7].request.Key))
}

func TestTraitsFollowTheServerVersion(t *testing.T) {
	for version, want := range map[string]serverTraits{
		"3.4.23": {}, "3.5.12": {}, "garbled": {},
		"3.4.31": {orderedProgress: true}, "3.5.13": {orderedProgress: true},
		"3.5.18": {orderedProgress: true, keepsCompactedDeletes: true}, "3.6.0": {orderedProgress: true, keepsCompactedDeletes: true},
	} {
		assert.Equal(t, want, traitsOf(version), version)
	}
}
