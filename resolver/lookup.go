package resolver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/outrigger/outrigger/internal/endpoint"
	"github.com/outrigger/outrigger/internal/timing"
)

func (d *Discovery) lookUp(ctx context.Context, e endpoint.Endpoint) ([]endpoint.Target, error) {
	ctx, cancel := context.WithTimeout(ctx, timing.DNSTimeout)
	defer cancel()
	names := []string{e.Address}
	if e.IsSRV() {
		var err error
		if names, err = d.lookUpSRV(ctx, e); err != nil {
			return nil, err
		}
	}
	var addresses []string
	var failure error
	for _, name := range names {
		found, err := d.lookUpHost(ctx, name)
		if dnsErr, ok := errors.AsType[*net.DNSError](err); err != nil && (!ok || !dnsErr.IsNotFound) {
			return nil, err // a part of the answer must not pass for the whole
		}
		addresses, failure = append(addresses, found...), err
	}
	if len(addresses) == 0 {
		return nil, failure
	}
	slices.Sort(addresses)
	var targets []endpoint.Target
	for _, address := range slices.Compact(addresses) {
		targets = append(targets, e.Target(address))
	}
	return targets, nil
}

// lookUpSRV asks for the one service that fits the connection, so that DNS cannot talk a client out of TLS.
func (d *Discovery) lookUpSRV(ctx context.Context, e endpoint.Endpoint) (names []string, err error) {
	service := "etcd-client"
	if d.cfg.TLS {
		service += "-ssl"
	}
	domain, name := e.SRV()
	if name != "" {
		service += "-" + name
	}
	_, records, err := d.cfg.DNS.LookupSRV(ctx, service, "tcp", domain)
	for _, r := range records {
		if r.Target != "." {
			names = append(names, net.JoinHostPort(strings.TrimSuffix(r.Target, "."), strconv.Itoa(int(r.Port))))
		}
	}
	if len(names) == 0 {
		return nil, cmp.Or(err, fmt.Errorf("no _%s._tcp.%s records", service, domain))
	}
	return names, nil
}

func (d *Discovery) expands(address string) bool {
	host, _, err := net.SplitHostPort(address)
	if d.cfg.KeepNames || err != nil || host == "" || strings.HasPrefix(address, "unix:") {
		return false
	}
	_, err = netip.ParseAddr(host)
	return err != nil
}

func (d *Discovery) lookUpHost(ctx context.Context, address string) ([]string, error) {
	if !d.expands(address) {
		return []string{address}, nil
	}
	host, port, _ := net.SplitHostPort(address)
	ips, err := d.cfg.DNS.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return nil, err
	}
	var addresses []string
	var v4 int
	for _, ip := range ips {
		ip = ip.Unmap()
		if ip.Is4() {
			v4++
		}
		addresses = append(addresses, net.JoinHostPort(ip.String(), port))
	}
	// One address per family is one host. The dialer chooses between those, and
	// follows a change of address at its next dial.
	if d.cfg.DNS == nil && v4 <= 1 && len(ips)-v4 <= 1 {
		return []string{address}, nil
	}
	return addresses, nil
}
