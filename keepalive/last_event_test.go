package keepalive

import (
	"testing"

	"github.com/stretchr/testify/assert"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

func TestWitnessIsContradictedOnlyByProof(t *testing.T) {
	kv := func(revision int64, value string) *mvccpb.KeyValue {
		return &mvccpb.KeyValue{Key: []byte("k"), ModRevision: revision, Value: []byte(value)}
	}
	put, del := &mvccpb.Event{Kv: kv(5, "v")}, &mvccpb.Event{Type: mvccpb.Event_DELETE, Kv: kv(5, "")}
	for name, tc := range map[string]struct {
		events     []*mvccpb.Event
		filtered   bool
		before, at *mvccpb.KeyValue
		want       bool
	}{
		"put is there":                      {events: []*mvccpb.Event{put}, at: kv(5, "v")},
		"put has another value":             {events: []*mvccpb.Event{put}, at: kv(5, "w"), want: true},
		"put is not at its revision":        {events: []*mvccpb.Event{put}, at: kv(3, "v"), filtered: true, want: true},
		"put is missing":                    {events: []*mvccpb.Event{put}, want: true},
		"put may have a hidden delete":      {events: []*mvccpb.Event{put}, filtered: true},
		"delete is there":                   {events: []*mvccpb.Event{del}, before: kv(3, "v")},
		"deleted key lives":                 {events: []*mvccpb.Event{del}, at: kv(3, "v"), filtered: true, want: true},
		"deleted key never lived":           {events: []*mvccpb.Event{del}, want: true},
		"delete follows its revision's put": {events: []*mvccpb.Event{put, del}},
		"delete may have a hidden put":      {events: []*mvccpb.Event{del}, at: kv(5, "v"), filtered: true},
	} {
		request := &pb.WatchCreateRequest{}
		if tc.filtered {
			request.Filters = []pb.WatchCreateRequest_FilterType{pb.WatchCreateRequest_NOPUT}
		}
		var w lastEvent
		w.take(request, tc.events, false)
		got, err := w.contradicted(func(revision int64) (*mvccpb.KeyValue, error) {
			return map[int64]*mvccpb.KeyValue{4: tc.before, 5: tc.at}[revision], nil
		})
		assert.NoError(t, err)
		assert.Equal(t, tc.want, got, name)
	}
}
