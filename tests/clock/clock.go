// Package clock makes a process's clock jump and drift, without root. That takes a build
// in which package time is patched:
//
//	go test -overlay "$(go run ./tests/clock/overlay)" ./tests
//
// A process of such a build obeys the file that [Env] names, or that it has chosen to [Follow].
package clock

import (
	"encoding/binary"
	"errors"
	"os"
	"time"
)

// Env names the environment variable that gives a process its file.
const Env = "OUTRIGGER_CLOCK"

// Skew is what is wrong with a clock. The zero value is nothing.
type Skew struct {
	// Jump is added to the time of day. The monotonic clock does not see it.
	Jump time.Duration
	// Drift is the fraction by which both clocks, and all timers, run fast.
	Drift float64
}

// follower is what the overlay adds to package time.
type follower interface{ FollowClockFile(path string) error }

// Skewable reports whether this program was built with the overlay.
func Skewable() bool {
	_, ok := any(time.UTC).(follower)
	return ok
}

// Follow makes this process obey the file, which it creates if [Set] has not.
func Follow(path string) error {
	f, ok := any(time.UTC).(follower)
	if !ok {
		return errors.New("this build's clock cannot be skewed")
	}
	return f.FollowClockFile(path)
}

// Set skews the clocks of the processes that obey the file.
func Set(path string, s Skew) error {
	file, err := os.OpenFile(path, os.O_CREATE|os.O_WRONLY, 0o600) // in place: it is mapped
	if err != nil {
		return err
	}
	return errors.Join(binary.Write(file, binary.NativeEndian, [2]int64{int64(s.Jump), int64(s.Drift * 1e6)}), file.Close())
}
