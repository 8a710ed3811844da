package client

import (
	"github.com/outrigger/outrigger/balancer"
	"github.com/outrigger/outrigger/keepalive"
	"github.com/outrigger/outrigger/retry"
)

// Option changes a default. None is needed for safety or for failover.
type Option func(*settings) error

// settings is the configuration of each layer.
type settings struct {
	balancer balancer.Config
	retry    retry.Config
	streams  keepalive.Config
	hooks    Hooks
}

// WithWaitForever makes a unary call with no deadline wait for a usable member as
// long as it takes, as clientv3 does. By default it gives up after 30 s.
func WithWaitForever() Option {
	return func(s *settings) error {
		s.retry.GiveUpAfter = -1
		return nil
	}
}
