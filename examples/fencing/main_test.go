package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestPausedHolderLosesNoUpdate(t *testing.T) { require.NoError(t, run(4*time.Second)) }
