package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/rpc"
	"github.com/outrigger/outrigger/internal/wait"
)

func newStatus(upstream *upstreamFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the cluster as a client sees it",
		Long:  "Show the cluster as a client sees it. The exit status is 1 if no member proves quorum.",
		Args:  cobra.NoArgs,
	}
	watch := cmd.Flags().Bool("watch", false, "show it again every second, until interrupted")
	format := cmd.Flags().StringP("write-out", "w", "table", "table or json")
	timeout := cmd.Flags().Duration("command-timeout", 5*time.Second, "how long to wait for a verdict on every endpoint")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		write, ok := map[string]writer{"table": writeTable, "simple": writeTable, "json": writeJSON}[strings.ToLower(strings.TrimSpace(*format))]
		if !ok {
			return fmt.Errorf("--write-out %q: use table or json", *format)
		}
		cli, err := connectForStatus(upstream)
		if err != nil {
			return err
		}
		defer cli.Close()
		ctx := cmd.Context()
		s := look(ctx, cli, *timeout)
		err = write(cmd.OutOrStdout(), reportOf(s))
		for *watch && err == nil && wait.For(ctx, time.Second) == nil {
			// A look that is interrupted has no verdict, and must not set the exit status.
			if next := look(ctx, cli, time.Second); ctx.Err() == nil {
				s, err = next, write(cmd.OutOrStdout(), reportOf(next))
			}
		}
		if err == nil && s.Quorum != health.Proven {
			return errors.New("no member proves quorum")
		}
		return err
	}
	return cmd
}

// connectForStatus goes on without a login if that fails for want of a cluster, which is
// just when the status is needed.
func connectForStatus(upstream *upstreamFlags) (*clientv3.Client, error) {
	cfg, opts, err := upstream.config()
	if err != nil {
		return nil, err
	}
	cfg.Logger = zap.NewNop()
	cli, err := client.New(cfg, opts...)
	if err != nil && cfg.Username != "" && !errors.Is(err, rpctypes.ErrAuthFailed) {
		cfg.Username, cfg.Password = "", ""
		return client.New(cfg, opts...)
	}
	return cli, err
}

// look reads through each healthy member, since a quiet client does not probe, and then
// waits until every endpoint has a verdict.
func look(ctx context.Context, cli *clientv3.Client, timeout time.Duration) health.Snapshot {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	awaitVerdicts := func() {
		for undecided(client.Health(cli)) && wait.For(ctx, 20*time.Millisecond) == nil {
		}
	}
	awaitVerdicts()
	if client.Health(cli).Quorum == health.Proven {
		var reads sync.WaitGroup
		for range client.Health(cli).Members {
			reads.Go(func() { _, _ = cli.Get(ctx, rpc.ProbeKey, clientv3.WithCountOnly()) }) // the snapshot tells how it went
		}
		reads.Wait()
		awaitVerdicts()
	}
	return client.Health(cli)
}

func undecided(s health.Snapshot) bool {
	return s.Quorum != health.Lost && slices.ContainsFunc(s.Members, func(m health.Member) bool {
		return m.State == health.Connecting || m.State == health.Suspect
	})
}
