package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// A work prepares one caller, and returns the call that it repeats.
type work func(ctx context.Context, cli *clientv3.Client, key, value string) (call func() error)

func errorOf[T any](_ T, err error) error { return err }

func getWork(ctx context.Context, cli *clientv3.Client, key, value string) func() error {
	must(cli.Put(ctx, key, value))
	return func() error {
		resp, err := cli.Get(ctx, key)
		if err == nil && len(resp.Kvs[0].Value) != len(value) {
			return errors.New("a Get returned the wrong value")
		}
		return err
	}
}

func putWork(ctx context.Context, cli *clientv3.Client, key, value string) func() error {
	return func() error { return errorOf(cli.Put(ctx, key, value)) }
}

// txnWork is Kubernetes' update.
func txnWork(ctx context.Context, cli *clientv3.Client, key, value string) func() error {
	revision := must(cli.Put(ctx, key, value)).Header.Revision
	return func() error {
		resp, err := cli.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", revision)).
			Then(clientv3.OpPut(key, value)).Else(clientv3.OpGet(key)).Commit()
		if err == nil {
			revision = resp.Header.Revision
		}
		return err
	}
}

func rangeWork(ctx context.Context, cli *clientv3.Client, key, value string) func() error {
	if strings.HasSuffix(key, "/0") {
		must(cli.Txn(ctx).Then(puts("range/", 100, value)...).Commit())
	}
	return func() error { return errorOf(cli.Get(ctx, "range/", clientv3.WithPrefix())) }
}

// puts writes a value to n keys under a prefix.
func puts(prefix string, n int, value string) (ops []clientv3.Op) {
	for i := range n {
		ops = append(ops, clientv3.OpPut(fmt.Sprint(prefix, i), value))
	}
	return ops
}

// watchWork is a write and the wait for its event.
func watchWork(ctx context.Context, cli *clientv3.Client, key, value string) func() error {
	events := cli.Watch(ctx, key)
	return func() error {
		if _, err := cli.Put(ctx, key, value); err != nil {
			return err
		}
		resp := <-events
		return resp.Err()
	}
}

func leaseWork(ctx context.Context, cli *clientv3.Client, _, _ string) func() error {
	lease := must(cli.Grant(ctx, 3600))
	return func() error { return errorOf(cli.KeepAliveOnce(ctx, lease.ID)) }
}
