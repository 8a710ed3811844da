package client_test

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/retry"
	"github.com/outrigger/outrigger/tests/fake"
)

func TestNewDoesNotWaitButWaitReadyDoes(t *testing.T) {
	simulate(t, func(r *rig) {
		r.cluster.SetFaults(fake.Down)
		start := time.Now()
		r.open()
		r.expect(time.Since(start) == 0, "New took %v", time.Since(start))
		err := client.WaitReady(r.within(time.Second), r.cli)
		r.expect(errors.Is(err, context.DeadlineExceeded) && strings.Count(err.Error(), "connection refused") == 3, "got %v", err)
		r.leader.SetFaults(fake.None)
		r.must(client.WaitReady(r.within(2*time.Second), r.cli))
	})
}

func TestTheRecordNamesTheCauseOfADeadline(t *testing.T) {
	for cause, provoke := range map[string]func(*rig){
		"connection refused": func(r *rig) { r.cluster.SetFaults(fake.Down); r.open() },
		"stopped answering":  func(r *rig) { r.connect(); r.cluster.SetFaults(fake.Blackholed) },
		"no quorum":          func(r *rig) { r.connect(); r.cluster.SetFaults(fake.Isolated) },
	} {
		t.Run(cause, func(t *testing.T) {
			simulate(t, func(r *rig) {
				provoke(r)
				ctx, recorder := retry.WithRecorder(r.within(5 * time.Second))
				_, err := r.cli.Get(ctx, "k")
				r.expect(err == context.DeadlineExceeded, "got %v", err)
				known := recorder.Last().Cluster
				r.expect(strings.Contains(known.String(), cause), "recorded %v", known)
			})
		})
	}
}

func TestCallsFailAtOnceWhenNoEndpointIsTrusted(t *testing.T) {
	simulate(t, func(r *rig) {
		r.useUntrustedCluster()
		r.open()
		ctx, recorder := retry.WithRecorder(r.within(time.Millisecond))
		_, err := r.cli.Get(ctx, "k")
		r.expect(status.Code(err) == codes.FailedPrecondition && strings.Contains(err.Error(), "unknown authority"), "got %v", err)
		known := recorder.Last().Cluster
		r.expect(strings.Contains(known.String(), "unknown authority"), "recorded %v", known)
	})
}

func (r *rig) useUntrustedCluster() {
	public, private, err := ed25519.GenerateKey(nil)
	r.must(err)
	template := &x509.Certificate{DNSNames: []string{"a", "b", "c"}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	r.must(err)
	creds := credentials.NewServerTLSFromCert(&tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private})
	r.cfg = fake.New(r, fake.Config{ServerOptions: []grpc.ServerOption{grpc.Creds(creds)}}).ClientConfig()
	r.cfg.TLS = &tls.Config{RootCAs: x509.NewCertPool()}
}

func TestACallWithNoDeadlineGivesUp(t *testing.T) {
	for name, fault := range map[string]fake.Fault{"down": fake.Down, "frozen": fake.Blackholed, "stalled": fake.StorageStalled} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.connect()
				r.cluster.SetFaults(fault)
				ctx, cancel := context.WithCancel(r.Context())
				defer time.AfterFunc(time.Hour, cancel).Stop()
				start := time.Now()
				_, err := r.cli.Get(ctx, "k")
				r.expect(time.Since(start).Round(time.Second) == 30*time.Second, "gave up after %v", time.Since(start))
				r.expect(status.Code(err) == codes.Unavailable && strings.Contains(err.Error(), r.other.Endpoint), "got %v", err)
				_, err = r.cli.Put(ctx, "k", "v")
				r.expect(retry.OutcomeOf(err) == retry.NotApplied, "a write got %v", err)
			})
		})
	}
}

func TestAWaitingCallEndsSoonAfterALongOutage(t *testing.T) {
	for name, fault := range map[string]fake.Fault{"down": fake.Down, "frozen": fake.Blackholed, "no quorum": fake.Isolated} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				r.connect(client.WithWaitForever())
				r.cluster.SetFaults(fault)
				healed := time.Now().Add(10 * time.Minute)
				time.AfterFunc(time.Until(healed), func() { r.cluster.SetFaults(fake.None) })
				_, err := r.cli.Get(r.Context(), "k")
				r.must(err)
				_, err = r.cli.Put(r.Context(), "k", "v")
				r.must(err)
				r.expect(time.Since(healed) <= 2*time.Second, "back after %v", time.Since(healed))
			})
		})
	}
}

func TestRetriesAddLittleToAnOverloadedCluster(t *testing.T) {
	overloaded := failWith(status.Error(codes.Unavailable, "overloaded"))
	for name, hook := range map[string]fake.Hook{"probes fail too": overloaded, "probes pass": on(get, overloaded)} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(r *rig) {
				const clients, callsEach = 200, 100
				var calls sync.WaitGroup
				time.AfterFunc(500*time.Millisecond, func() { r.cluster.SetHook(hook) })
				for range clients {
					r.open()
					cli := r.cli
					calls.Go(func() {
						time.Sleep(time.Second)
						for range callsEach {
							calls.Go(func() {
								_, err := cli.Get(r.within(time.Second), "k")
								r.expect(err != nil, "a Get succeeded")
							})
							time.Sleep(100 * time.Millisecond)
						}
					})
				}
				calls.Wait()
				attempts := r.cluster.Calls(get)
				r.Logf("%d calls, %d attempts, %d probes", clients*callsEach, attempts, r.cluster.Calls(fake.Probe))
				r.expect(attempts <= clients*callsEach*12/10, "%d attempts for %d calls", attempts, clients*callsEach)
				probes := r.cluster.Calls(fake.Probe)
				r.expect(probes <= clients*callsEach*6/10, "%d probes for %d calls", probes, clients*callsEach)
			})
		})
	}
}

func TestClientsDoNotReconnectInStep(t *testing.T) {
	simulate(t, func(r *rig) {
		const clients = 200
		r.cfg.Endpoints = []string{r.leader.Endpoint}
		for range clients {
			r.open()
		}
		time.Sleep(time.Second)
		r.leader.SetFaults(fake.Down)
		time.Sleep(5 * time.Second)
		perSlot := map[time.Time]int{}
		for _, at := range r.leader.Dials()[clients:] {
			perSlot[at.Truncate(10*time.Millisecond)]++
		}
		r.expect(len(perSlot) > 0, "nobody dialed again")
		for at, n := range perSlot {
			r.expect(n <= clients/4, "%d dials within 10 ms of %v", n, at)
		}
	})
}
