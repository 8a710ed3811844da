package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// A work prepares one caller, and returns the call that it repeats.
type work func(ctx context.Context, cli *clientv3.Client, key, value string) (call func() error, err error)

func getWork(ctx context.Context, cli *clientv3.Client, key, value string) (func() error, error) {
	_, err := cli.Put(ctx, key, value)
	return func() error {
		resp, err := cli.Get(ctx, key)
		if err == nil && len(resp.Kvs[0].Value) != len(value) {
			return errors.New("a Get returned the wrong value")
		}
		return err
	}, err
}

func putWork(ctx context.Context, cli *clientv3.Client, key, value string) (func() error, error) {
	return func() error {
		_, err := cli.Put(ctx, key, value)
		return err
	}, nil
}

// txnWork is Kubernetes' update.
func txnWork(ctx context.Context, cli *clientv3.Client, key, value string) (func() error, error) {
	put, err := cli.Put(ctx, key, value)
	if err != nil {
		return nil, err
	}
	revision := put.Header.Revision
	return func() error {
		resp, err := cli.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", revision)).
			Then(clientv3.OpPut(key, value)).Else(clientv3.OpGet(key)).Commit()
		if err == nil {
			revision = resp.Header.Revision
		}
		return err
	}, nil
}

const rangeKeys = 100

func rangeWork(ctx context.Context, cli *clientv3.Client, key, value string) (func() error, error) {
	var err error
	if strings.HasSuffix(key, "/0") {
		var puts []clientv3.Op
		for i := range rangeKeys {
			puts = append(puts, clientv3.OpPut(fmt.Sprint("range/", i), value))
		}
		_, err = cli.Txn(ctx).Then(puts...).Commit()
	}
	return func() error {
		_, err := cli.Get(ctx, "range/", clientv3.WithPrefix())
		return err
	}, err
}

// watchWork is a write and the wait for its event.
func watchWork(ctx context.Context, cli *clientv3.Client, key, value string) (func() error, error) {
	events := cli.Watch(ctx, key)
	return func() error {
		if _, err := cli.Put(ctx, key, value); err != nil {
			return err
		}
		resp := <-events
		return resp.Err()
	}, nil
}

func leaseWork(ctx context.Context, cli *clientv3.Client, _, _ string) (func() error, error) {
	lease, err := cli.Grant(ctx, 3600)
	return func() error {
		_, err := cli.KeepAliveOnce(ctx, lease.ID)
		return err
	}, err
}
