package tests

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outrigger/outrigger/tests/harm"
)

// No other test runs beside these, as it would cause hedges and probes that count against the client.
func TestHealthyClusterUnderLoadComesToNoHarm(t *testing.T) {
	for _, s := range harm.Scenarios(false) {
		t.Run(s.Name, func(t *testing.T) {
			if !s.UsesAllCores() {
				t.Parallel()
			}
			reserve(t, busy)
			stock, ours, err := s.Compare(t.Context())
			require.NoError(t, err)
			t.Logf("\nclientv3  %+v\nOutrigger %+v", stock, ours)
			most := s.Limits(stock)
			assert.LessOrEqual(t, ours.Failed, most.Failed, "failed calls")
			assert.LessOrEqual(t, ours.BytesSent, most.BytesSent, "bytes sent")
			assert.LessOrEqual(t, ours.Hedges, most.Hedges, "hedges")
			assert.LessOrEqual(t, ours.Dials, most.Dials, "dials")
		})
	}
}
