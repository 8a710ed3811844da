package metrics_test

import (
	"log"

	"github.com/prometheus/client_golang/prometheus"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/outrigger/outrigger/client"
	"github.com/outrigger/outrigger/metrics"
)

func ExampleCollector() {
	collector := metrics.NewCollector()
	prometheus.MustRegister(collector)
	cli, err := client.New(clientv3.Config{Endpoints: []string{"etcd-1:2379", "etcd-2:2379", "etcd-3:2379"}}, collector.Option())
	if err != nil {
		log.Fatal(err)
	}
	defer cli.Close()
}
