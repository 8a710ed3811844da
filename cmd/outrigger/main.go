// Command outrigger shows an etcd cluster as a client sees it, and gives clients in any
// language Outrigger's failover through a local proxy.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	if err := newRoot().ExecuteContext(ctx); err != nil {
		os.Exit(1)
	}
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:          "outrigger",
		Short:        "Failover for etcd clients",
		Long:         "Failover for etcd clients.\n\nEach global flag can also be set as ETCDCTL_NAME, as for etcdctl.",
		SilenceUsage: true,
	}
	var upstream upstreamFlags
	upstream.register(root.PersistentFlags())
	root.PersistentPreRunE = func(*cobra.Command, []string) error { return readEnvironment(root.PersistentFlags()) }
	root.AddCommand(newStatus(&upstream), newProxy(&upstream))
	return root
}

// readEnvironment fills in the flags that the command line has left alone.
func readEnvironment(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(f *pflag.Flag) {
		name := "ETCDCTL_" + strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_"))
		if value := os.Getenv(name); value != "" && !f.Changed {
			if setErr := flags.Set(f.Name, value); setErr != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", name, setErr))
			}
		}
	})
	return err
}
