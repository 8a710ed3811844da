package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/outrigger/outrigger/etcdtest"
)

func TestMain(m *testing.M) {
	etcdtest.Main()
	m.Run()
}

func TestPausedHolderLosesNoUpdate(t *testing.T) { require.NoError(t, run(4*time.Second)) }
