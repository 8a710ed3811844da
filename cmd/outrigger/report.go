package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/outrigger/outrigger/health"
)

// report is the status as it is printed. IDs are hexadecimal, as in etcdctl.
type report struct {
	Cluster   string `json:"cluster,omitempty"`
	Quorum    bool   `json:"quorum"`
	Term      uint64 `json:"term"`
	Endpoints []row  `json:"endpoints"`
}

type row struct {
	Endpoint string `json:"endpoint"`
	Member   string `json:"member,omitempty"`
	Role     string `json:"role"`
	Term     uint64 `json:"term,omitempty"`
	// Lag is how many revisions the member is behind the newest, if that is known.
	Lag       *int64  `json:"lag,omitempty"`
	LatencyMS float64 `json:"latency_ms,omitempty"`
	State     string  `json:"state"`
	Reason    string  `json:"reason,omitempty"`
}

func reportOf(s health.Snapshot) report {
	r := report{Cluster: hexID(s.ClusterID), Quorum: s.Quorum == health.Proven, Term: s.Term}
	var newest int64
	for _, m := range s.Members {
		if m.Answering {
			newest = max(newest, m.Revision)
		}
	}
	for _, m := range s.Members {
		line := row{Endpoint: m.Endpoint, Member: hexID(m.ID), Role: m.Role.String(), Term: m.Term, State: m.State.String(), Reason: plainReason(m.Reason)}
		if m.Answering {
			line.LatencyMS = float64(m.Latency.Microseconds()) / 1000
		}
		if m.Answering && m.Revision > 0 {
			line.Lag = new(newest - m.Revision)
		}
		r.Endpoints = append(r.Endpoints, line)
	}
	return r
}

func plainReason(reason string) string {
	switch {
	case strings.Contains(reason, "connection refused"):
		return "connection refused"
	case strings.Contains(reason, "signed by unknown authority"):
		return "wrong CA: its certificate is signed by an unknown authority"
	}
	return reason
}

func hexID(id uint64) string {
	if id == 0 {
		return ""
	}
	return strconv.FormatUint(id, 16)
}

type writer func(io.Writer, report) error

func writeJSON(w io.Writer, r report) error { return json.NewEncoder(w).Encode(r) }

func writeTable(w io.Writer, r report) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "ENDPOINT\tMEMBER\tROLE\tTERM\tLAG\tLATENCY\tSTATE\tREASON")
	for _, line := range r.Endpoints {
		term, lag, latency := "-", "-", "-"
		if line.Term != 0 {
			term = fmt.Sprint(line.Term)
		}
		if line.Lag != nil {
			lag = fmt.Sprint(*line.Lag)
		}
		if line.LatencyMS != 0 {
			latency = fmt.Sprintf("%.1f ms", line.LatencyMS)
		}
		fmt.Fprintln(table, strings.Join([]string{
			printable(line.Endpoint), cmp.Or(line.Member, "-"), line.Role, term, lag, latency, line.State, printable(line.Reason),
		}, "\t"))
	}
	verdict := "not proven"
	if r.Quorum {
		verdict = "proven"
	}
	fmt.Fprintf(table, "Quorum %s. Cluster %s.\n\n", verdict, cmp.Or(r.Cluster, "unknown"))
	return table.Flush()
}

// printable keeps a server's or a certificate's text from steering the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if strconv.IsPrint(r) {
			return r
		}
		return '?'
	}, text)
}
