package keepalive

import (
	"time"

	"github.com/outrigger/outrigger/internal/backoff"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/pool"
	"github.com/outrigger/outrigger/internal/timing"
)

const (
	// minGaps is how many gaps between events make a rhythm.
	minGaps = 4
	// probeBurst is how many silences in a row may each have a probe. Further ones wait their
	// turn, so that a stream of bursts costs no more than a silent one.
	probeBurst = 4
)

// rhythm notices when a busy stream falls silent, and moves it before its member has a verdict.
// A move loses nothing, so it is enough that a peer answers a probe while the member does not.
type rhythm struct {
	// last is when the latest revision with events came, and wait the same on the connection.
	last     time.Time
	revision int64
	wait     evidence.Wait
	// longest is about the longest of the recent gaps between those, and gaps counts the first few.
	longest time.Duration
	gaps    int

	// timed is set while check has a wake-up booked, and explained once this silence has been looked into.
	timed, explained bool
	// probed is when the member was asked, and peerProbed when the peer was.
	probed, peerProbed time.Time
	peer               *pool.Conn
	// nextProbe paces the probes.
	nextProbe time.Time
	// margin is how long the last early move, at moved, waited. It doubles if they come often.
	margin time.Duration
	moved  time.Time
}

func (r *rhythm) begin() {
	r.last, r.probed, r.peer = time.Time{}, time.Time{}, nil
}

func (r *rhythm) event(now time.Time, revision int64, link *evidence.Link) {
	if !r.last.IsZero() && revision > r.revision {
		gap := now.Sub(r.last)
		if r.gaps == minGaps {
			gap = min(gap, r.limit()) // one pause does not blunt the next detection
		}
		r.longest, r.gaps = max(gap, r.longest-r.longest/32), min(r.gaps+1, minGaps)
	}
	r.last, r.revision, r.wait = now, revision, link.Wait(now)
	r.explained, r.probed, r.peer = false, time.Time{}, nil
}

// limit is the longest silence that is in rhythm.
func (r *rhythm) limit() time.Duration {
	return max(min(r.longest, timing.StreamProbe)*5/4+timing.RhythmSlack, timing.MinOverdue)
}

// busy is false of a stream so slow that the usual probes come as soon.
func (r *rhythm) busy() bool {
	return r.gaps >= minGaps && !r.last.IsZero() && !r.explained && r.limit() < timing.StreamProbe
}

// check returns when to be called again, or true if the stream is to move.
func (r *rhythm) check(now time.Time, s *stream, a *attempt, watches int) (wake time.Time, move bool) {
	r.timed = r.busy()
	if !r.timed {
		return time.Time{}, false
	}
	if r.probed.IsZero() {
		// The large event that is arriving, and the client's own load, are no silence.
		due := evidence.Latest(r.wait.Since().Add(r.limit()+a.conn.Allowance(now)), r.nextProbe.Add(-probeBurst*timing.StreamProbe))
		if now.Before(due) {
			return due, false
		}
		r.probed, r.wait, r.nextProbe = now, a.link.Wait(now), evidence.Latest(r.nextProbe, now).Add(timing.StreamProbe)
		a.conn.Verify(now)
	}
	waited := now.Sub(r.probed)
	if a.conn.ProvenSince(r.probed) || waited > timing.QuorumStalled { // the verdict is due by then
		r.timed, r.explained = false, true
		return time.Time{}, false
	}
	if now.Sub(r.moved) > timing.RelapseWindow {
		r.margin = 0
	}
	margin := backoff.Next(r.margin, timing.EarlyMove, timing.MinGrace)
	if due := r.wait.Since().Add(margin + 2*a.conn.Latency() + time.Duration(watches)*timing.EarlyMovePerWatch); now.Before(due) {
		return due, false
	}
	if r.peer == nil {
		route := a.route
		route.Avoid = []*pool.Conn{a.conn}
		r.peer, r.peerProbed = s.Pool.Choose(route), now
	}
	if r.peer != nil && r.peer != a.conn {
		if r.peer.ProvenSince(r.peerProbed) {
			r.margin, r.moved = margin, now
			return now, true
		}
		r.peer.Verify(r.peerProbed)
	}
	return now.Add(waited / 8), false // a proof changes no view
}
