// Package lock has locks and elections that stay safe when their holder stalls.
//
// No lock service can keep two parties from believing that they hold a lock: a holder
// can be paused just after it has checked. What makes the second one harmless is a
// fencing token, which rises with each holder. Guard writes to etcd with [Held.Txn] or
// [Held.Guard], and writes to anything else with [Held.Token] and a [Fence].
//
// A [Session] gives locks and elections on one cluster, and a [Quorum] a lock that
// outlives a whole cluster. Both work on any *clientv3.Client.
package lock

import "errors"

var (
	// ErrLocked means that another party holds the lock, or waits for it.
	ErrLocked = errors.New("lock: held by another")
	// ErrLost means that the lock's key is gone: its lease ran out or was revoked, or it was deleted.
	ErrLost = errors.New("lock: lost")
	// ErrExpired means that no renewal was confirmed in time, so the lock may soon be another's.
	ErrExpired = errors.New("lock: not renewed in time")
	// ErrReleased is the cause of a lock's context after its release.
	ErrReleased = errors.New("lock: released")
	// ErrClosed means that the session or its client was closed.
	ErrClosed = errors.New("lock: session closed")
	// ErrStaleToken means that a later holder has used the resource.
	ErrStaleToken = errors.New("lock: stale fencing token")

	errEmptyName = errors.New("lock: the name is empty")
)
