package keepalive

import (
	"bytes"
	"hash/crc32"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// lastEvent is what is kept of a delivered event, to tell later whether history still holds it.
// A restore keeps a beginning of history, so the latest event speaks for all before it.
type lastEvent struct {
	key []byte
	// revision is 0 if there has been no event.
	revision int64
	deleted  bool
	put      fingerprint
	// alone is set if the revision is known to have no other event on the key. etcd lets a
	// few Txns both put and delete a key, and a filter can hide either.
	alone bool
}

type fingerprint struct {
	create, mod, version, lease int64
	value                       uint32
}

func fingerprintOf(kv *mvccpb.KeyValue) fingerprint {
	return fingerprint{kv.GetCreateRevision(), kv.GetModRevision(), kv.GetVersion(), kv.GetLease(), crc32.ChecksumIEEE(kv.GetValue())}
}

// take keeps the last of events, if that is the latest so far. It copies: the caller owns them.
func (w *lastEvent) take(request *pb.WatchCreateRequest, events []*mvccpb.Event, fragmented bool) {
	last := events[len(events)-1]
	kv := last.GetKv()
	if kv.GetModRevision() <= w.revision {
		return
	}
	*w = lastEvent{key: append(w.key[:0], kv.GetKey()...), revision: kv.GetModRevision(), deleted: last.GetType() == mvccpb.Event_DELETE, put: fingerprintOf(kv)}
	w.alone = len(request.GetFilters()) == 0 && (!fragmented || !w.deleted)
	for _, e := range slices.Backward(events[:len(events)-1]) {
		if !w.deleted || e.GetKv().GetModRevision() != w.revision {
			break
		}
		w.alone = w.alone && !bytes.Equal(e.GetKv().GetKey(), w.key)
	}
}

// contradicted reports whether history provably lacks the event. at returns the key
// as of a revision, or nil if it did not exist.
func (w *lastEvent) contradicted(at func(revision int64) (*mvccpb.KeyValue, error)) (bool, error) {
	kv, err := at(w.revision)
	switch {
	case err != nil:
		return false, err
	case kv.GetModRevision() > w.revision:
		return false, nil // the server has not read at the revision
	case !w.deleted && kv == nil:
		return w.alone, nil
	case !w.deleted:
		return fingerprintOf(kv) != w.put, nil
	case kv != nil:
		return w.alone || kv.GetModRevision() != w.revision, nil
	case !w.alone:
		return false, nil
	}
	kv, err = at(w.revision - 1)
	return err == nil && kv == nil, err
}
