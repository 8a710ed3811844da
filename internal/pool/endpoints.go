package pool

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
	grpcresolver "google.golang.org/grpc/resolver"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/endpoint"
	"github.com/outrigger/outrigger/resolver"
)

// endpointList is which endpoints a pool is to have.
type endpointList struct {
	discovery *resolver.Discovery

	// mu guards the fields below. It is taken before the discovery's lock, and that before pool.mu.
	mu sync.Mutex
	// seeds are what the user gave, and advertised what the members say of themselves.
	seeds, advertised []endpoint.Endpoint
	// announced holds what auto-sync would set for each of the last two member lists.
	announced [2]map[string]bool

	// hints guards the two maps, which are read under the discovery's lock.
	hints sync.Mutex
	// onlyAdvertised marks the endpoints that the user did not give.
	onlyAdvertised map[string]bool
	// proxied holds, by name, addresses that gRPC has rewritten for an HTTP proxy.
	proxied map[string]grpcresolver.Address
}

// NoteMembers shows the pool a member list. With [Config.FollowMembership], it can
// then tell the endpoints that clientv3's auto-sync sets from those that the user does.
func (p *Pool) NoteMembers(members []*pb.Member) {
	if !p.cfg.FollowMembership {
		return
	}
	announced := map[string]bool{}
	for _, m := range members {
		if m.GetName() == "" || m.GetIsLearner() {
			continue
		}
		endpoints, _ := endpoint.Parse(m.GetClientURLs()...)
		for _, e := range endpoints {
			announced[e.Address] = true
		}
	}
	p.endpoints.mu.Lock()
	defer p.endpoints.mu.Unlock()
	p.endpoints.announced = [2]map[string]bool{announced, p.endpoints.announced[0]}
}

// SetResolved takes a new endpoint list from the gRPC resolver.
func (p *Pool) SetResolved(state grpcresolver.State) {
	r := &p.endpoints
	r.mu.Lock()
	defer r.mu.Unlock()
	endpoints, err := r.read(state)
	if err != nil {
		p.Log(zap.WarnLevel, "ignoring unusable etcd endpoints", zap.Error(err))
	}
	switch {
	case len(endpoints) == 0:
		// An empty list is a mistake, and would strand a client that works.
		if err == nil {
			err = errors.New("the endpoint list is empty")
		}
		if len(r.seeds) == 0 {
			p.unusable.Store(&err)
			p.publish(health.Snapshot{})
		}
		return
	case !r.fromSync(endpoints):
		r.seeds, r.advertised = endpoints, nil
	default:
		// What works is kept, in case that the new URLs turn out not to.
		r.advertised = append(endpoints, slices.DeleteFunc(r.advertised, func(e endpoint.Endpoint) bool {
			return listed(endpoints, e) || !p.works(e)
		})...)
	}
	p.unusable.Store(nil)
	p.applyEndpoints()
}

// fromSync reports whether the endpoints are those of a member list, no more and no fewer.
func (r *endpointList) fromSync(endpoints []endpoint.Endpoint) bool {
	return slices.ContainsFunc(r.announced[:], func(announced map[string]bool) bool {
		return len(announced) == len(endpoints) && !slices.ContainsFunc(endpoints, func(e endpoint.Endpoint) bool { return !announced[e.Address] })
	})
}

// read cleans what the gRPC resolver passes on, such as the arguments of SetEndpoints.
func (r *endpointList) read(state grpcresolver.State) (usable []endpoint.Endpoint, err error) {
	r.hints.Lock()
	defer r.hints.Unlock()
	for i, given := range state.Endpoints {
		for _, address := range given.Addresses {
			if address.Attributes != nil { // an HTTP proxy's address, with the real one hidden in it
				name := fmt.Sprintf("proxied endpoint %d", i+1)
				for r.proxied[name].Attributes != nil && !r.proxied[name].Equal(address) {
					name += "'"
				}
				r.proxied[name] = address
				usable = append(usable, endpoint.Endpoint{Address: name})
				continue
			}
			parsed, parseErr := endpoint.Parse(address.Addr)
			err = errors.Join(err, parseErr)
			for _, e := range parsed {
				if e.Address == address.Addr && !e.IsSRV() {
					e.ServerName = address.ServerName
				}
				if !listed(usable, e) {
					usable = append(usable, e)
				}
			}
		}
	}
	return usable, err
}

func listed(endpoints []endpoint.Endpoint, e endpoint.Endpoint) bool {
	return slices.ContainsFunc(endpoints, func(other endpoint.Endpoint) bool { return other.Address == e.Address })
}

// works reports whether some connection that came from e is in use and not out.
func (p *Pool) works(e endpoint.Endpoint) bool {
	return p.leadsTo(e, func(m health.Member) bool { return !m.State.Out() && m.State != health.Standby })
}

func (p *Pool) leadsTo(e endpoint.Endpoint, such func(health.Member) bool) bool {
	for _, c := range *p.conns.Load() {
		if m, ok := p.View().Member(c); ok && c.target.Source == e.Address && such(m) {
			return true
		}
	}
	return false
}

// advertisedSuffice reports whether most advertised endpoints answer for the cluster, and it has a quorum.
func (p *Pool) advertisedSuffice() bool {
	v, proven := p.View(), 0
	for _, e := range p.endpoints.advertised {
		if p.leadsTo(e, func(m health.Member) bool { return !m.State.Out() && m.ClusterID != 0 && m.ClusterID == v.ClusterID }) {
			proven++
		}
	}
	return v.Quorum < health.Stalled && 2*proven > len(p.endpoints.advertised)
}

// applyEndpoints drops a seed that is dead and no longer a member, for as long as
// the members that replaced it can be reached and have a quorum.
func (p *Pool) applyEndpoints() {
	r := &p.endpoints
	var endpoints []endpoint.Endpoint
	replaced := p.advertisedSuffice()
	for _, e := range r.seeds {
		if !replaced || listed(r.advertised, e) || p.works(e) {
			endpoints = append(endpoints, e)
		}
	}
	p.seedsDropped.Store(len(endpoints) < len(r.seeds))
	onlyAdvertised := map[string]bool{}
	for _, e := range r.advertised {
		if !listed(r.seeds, e) {
			endpoints, onlyAdvertised[e.Address] = append(endpoints, e), true
		}
	}
	r.hints.Lock()
	r.onlyAdvertised = onlyAdvertised
	r.hints.Unlock()
	r.discovery.Set(endpoints)
}

// restoreSeeds is the way back when the advertised members are lost.
func (p *Pool) restoreSeeds() {
	p.endpoints.mu.Lock()
	defer p.endpoints.mu.Unlock()
	p.applyEndpoints()
}
