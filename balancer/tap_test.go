package balancer

import (
	"bytes"
	"maps"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"

	"github.com/outrigger/outrigger/health"
	"github.com/outrigger/outrigger/internal/evidence"
	"github.com/outrigger/outrigger/internal/timing"
)

func TestTapFollowsFramesHoweverTheyAreSplit(t *testing.T) {
	var wire bytes.Buffer
	framer, large := http2.NewFramer(&wire, nil), make([]byte, fullFrame)
	for _, err := range []error{
		framer.WriteSettings(http2.Setting{ID: http2.SettingMaxFrameSize, Val: fullFrame}, http2.Setting{ID: http2.SettingMaxConcurrentStreams, Val: 2}),
		framer.WriteSettingsAck(),
		framer.WriteData(1, false, large),
		framer.WriteData(3, false, large),
		framer.WriteData(5, false, large),
		framer.WriteData(7, false, large[:10]),
		framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, EndStream: true, EndHeaders: true}),
		framer.WriteRSTStream(5, http2.ErrCodeCancel),
	} {
		require.NoError(t, err)
	}
	for _, size := range []int{1, 2, 7, frameHeaderSize, 4096, wire.Len()} {
		monitor := health.NewMonitor(evidence.NewCluster(time.Now()), evidence.MonitorConfig{}, nil, func(health.Snapshot) {})
		endpoint := monitor.Add("a:2379", nil, false)
		tap, start := &tap{link: endpoint.NewLink()}, time.Now().Add(-time.Nanosecond)
		for chunk := range slices.Chunk(wire.Bytes(), size) {
			tap.received(chunk)
		}
		assert.Equal(t, []uint32{3}, slices.Collect(maps.Keys(tap.unfinished)), "reads of %d bytes", size)
		assert.True(t, tap.link.ReceivedLargeSince(start))
		assert.True(t, endpoint.HasRoom(tap.link))
		endpoint.Carry()
		assert.False(t, endpoint.HasRoom(tap.link), "a limit of two streams")
		monitor.Close()
	}
}

func TestTapForgetsStreamsThatNeverEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var wire bytes.Buffer
		framer, tap := http2.NewFramer(&wire, nil), &tap{link: &evidence.Link{}}
		for id := range uint32(1000) {
			require.NoError(t, framer.WriteData(2*id+1, false, make([]byte, largeFrame)))
			tap.received(wire.Next(wire.Len()))
			time.Sleep(timing.LargeFrameMemory / 10)
		}
		assert.LessOrEqual(t, len(tap.unfinished), 22)
	})
}
