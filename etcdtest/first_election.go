package etcdtest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

// electionTimeout is etcd's default: the least that members wait before they campaign.
const electionTimeout = time.Second

// campaign has a member of a new cluster call the first election at once, since waiting for
// it is most of a start. Should that fail, the members hold one after their timeout.
func (m *Member) campaign(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, electionTimeout)
	defer cancel()
	// A member ignores the message until it has applied its membership, and once it campaigns.
	_ = poll(ctx, "elect "+m.Name, func(ctx context.Context) error {
		if p, _ := m.current(); !p.alive() {
			return errExited
		}
		var version struct {
			Server  string `json:"etcdserver"`
			Cluster string `json:"etcdcluster"`
		}
		if _, err := m.askPeerPort(ctx, "/version", &version); err != nil {
			return err
		}
		if version.Cluster != "not_decided" { // deciding it is a leader's first act
			return nil
		}
		return errors.Join(errors.New("no leader yet"), m.sendTimeoutNow(ctx, version.Server))
	})
}

// sendTimeoutNow sends the raft message by which a leader hands over to a follower.
func (m *Member) sendTimeoutNow(ctx context.Context, serverVersion string) error {
	type peer struct {
		ID   uint64 `json:"id"`
		Name string `json:"name"`
	}
	var peers []peer
	header, err := m.askPeerPort(ctx, "/members", &peers)
	if err != nil {
		return err
	}
	self := slices.IndexFunc(peers, func(p peer) bool { return p.Name == m.Name })
	if self < 0 {
		return fmt.Errorf("%s does not list itself", m)
	}
	const msgTimeoutNow = 14
	var message []byte
	for i, value := range []uint64{msgTimeoutNow, peers[self].ID, peers[self].ID} { // type, to, from
		message = protowire.AppendVarint(protowire.AppendTag(message, protowire.Number(i+1), protowire.VarintType), value)
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+m.peerPort.addr()+"/raft", bytes.NewReader(message))
	if err != nil {
		return err
	}
	req.Header.Set("X-Etcd-Cluster-ID", header.Get("X-Etcd-Cluster-ID"))
	req.Header.Set("X-Server-Version", serverVersion)
	_, _, err = roundTrip(req)
	return err
}

func (m *Member) askPeerPort(ctx context.Context, path string, answer any) (http.Header, error) {
	body, header, err := get(ctx, m.peerPort, path)
	if err != nil {
		return nil, err
	}
	return header, json.Unmarshal(body, answer)
}

func get(ctx context.Context, at port, path string) ([]byte, http.Header, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+at.addr()+path, nil)
	if err != nil {
		return nil, nil, err
	}
	return roundTrip(req)
}

// roundTrip uses no proxy, and leaves no connection open.
func roundTrip(req *http.Request) ([]byte, http.Header, error) {
	resp, err := (&http.Transport{DisableKeepAlives: true, DisableCompression: true}).RoundTrip(req)
	if err != nil {
		return nil, nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return body, resp.Header, err
}
