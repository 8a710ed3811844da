package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/outrigger/outrigger/etcdtest"
	"github.com/outrigger/outrigger/tests/load"
)

type options struct {
	faults     []etcdtest.Fault
	contenders []contender
	hold       time.Duration // how long each fault lasts
}

// parseOptions writes to help only when asked, and then returns flag.ErrHelp.
func parseOptions(args []string, help io.Writer) (opts options, err error) {
	flags := flag.NewFlagSet("failover", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	faults := flags.String("faults", "follower-isolated,leader-killed,follower-frozen", "comma-separated `names` of the faults to inject in turn, or all")
	clients := flags.String("clients", "clientv3,outrigger,exactly-once", "comma-separated `names` of the clients to compare, or all")
	flags.DurationVar(&opts.hold, "hold", 8*time.Second, "how long each fault lasts; calls have a deadline of "+load.StandardDeadline.String())

	switch err := flags.Parse(args); {
	case errors.Is(err, flag.ErrHelp):
		printHelp(help, flags)
		return opts, err
	case err != nil:
		return opts, fmt.Errorf("%w (see -help)", err)
	case flags.NArg() > 0:
		return opts, fmt.Errorf("unexpected argument %q (see -help)", flags.Arg(0))
	case opts.hold <= 0:
		return opts, fmt.Errorf("-hold must be positive, not %v", opts.hold)
	}
	if opts.faults, err = choose(*faults, etcdtest.Faults(), func(f etcdtest.Fault) string { return f.Name }); err != nil {
		return opts, fmt.Errorf("-faults: %w", err)
	}
	if opts.contenders, err = choose(*clients, contenders(), func(c contender) string { return c.Name }); err != nil {
		return opts, fmt.Errorf("-clients: %w", err)
	}
	return opts, nil
}

// choose looks up a list of names, ignoring case, spaces and empty entries.
func choose[T any](list string, choices []T, nameOf func(T) string) (chosen []T, err error) {
	var names []string
	for _, choice := range choices {
		names = append(names, strings.ToLower(nameOf(choice)))
	}
	hint := "choose from " + strings.Join(names, ", ") + ", all"
	for entry := range strings.FieldsSeq(strings.ReplaceAll(list, ",", " ")) {
		switch i := slices.Index(names, strings.ToLower(entry)); {
		case i >= 0:
			chosen = append(chosen, choices[i])
		case strings.EqualFold(entry, "all"):
			chosen = append(chosen, choices...)
		default:
			return nil, fmt.Errorf("unknown name %q; %s", entry, hint)
		}
	}
	if len(chosen) == 0 {
		return nil, errors.New("no name given; " + hint)
	}
	return chosen, nil
}

func printHelp(w io.Writer, flags *flag.FlagSet) {
	fmt.Fprint(w, "Compares etcd clients while members of a local cluster fail.\n\nFlags:\n")
	flags.SetOutput(w)
	flags.PrintDefaults()
	fmt.Fprint(w, "\nFaults:\n")
	for _, f := range etcdtest.Faults() {
		fmt.Fprintf(w, "  %-21s%s\n", f.Name, f.Description)
	}
	fmt.Fprint(w, "\nClients:\n")
	for _, c := range contenders() {
		fmt.Fprintf(w, "  %-21s%s\n", c.Name, c.description)
	}
}
