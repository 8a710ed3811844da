package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/outrigger/outrigger/internal/wait"
)

const (
	pollInterval = 10 * time.Millisecond
	// tryLimit keeps a call that a broken member swallowed from ending a wait.
	tryLimit = time.Second
	// waitLimit turns a hang into an error that says what was awaited.
	waitLimit = time.Minute
)

// poll repeats try until it succeeds, a process it needs exits, or time is up.
func poll(ctx context.Context, goal string, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, waitLimit)
	defer cancel()
	for {
		tryCtx, cancel := context.WithTimeout(ctx, tryLimit)
		err := try(tryCtx)
		cancel()
		if err == nil {
			return nil
		}
		if errors.Is(err, errExited) {
			return fmt.Errorf("%s: %w", goal, err)
		}
		if wait.For(ctx, pollInterval) != nil {
			return fmt.Errorf("%s: %w (last try: %w)", goal, ctx.Err(), err)
		}
	}
}

// listening returns nil if the process has opened its port.
func (p *process) listening(ctx context.Context, at port) error {
	if !p.alive() {
		return p.exitError()
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp4", at.addr())
	if err != nil {
		return err
	}
	return conn.Close()
}
