package lock

import (
	"io"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestFenceRefusesOnlyLowerTokens(t *testing.T) {
	var fence Fence
	var ran []Token
	do := func(token Token, result error) error {
		return fence.Do(token, func() error { ran = append(ran, token); return result })
	}
	require.NoError(t, do(5, nil))
	require.NoError(t, do(5, nil))
	require.ErrorIs(t, do(4, nil), ErrStaleToken)
	require.ErrorIs(t, do(7, io.EOF), io.EOF)
	require.ErrorIs(t, do(6, nil), ErrStaleToken, "a call that failed may have changed the resource")
	require.Equal(t, []Token{5, 5, 7}, ran)
}

func TestFenceRunsCallsInTokenOrder(t *testing.T) {
	var fence Fence
	var ran []Token
	var callers sync.WaitGroup
	for token := range Token(100) {
		callers.Go(func() { _ = fence.Do(token, func() error { ran = append(ran, token); return nil }) })
	}
	callers.Wait()
	require.True(t, slices.IsSorted(ran))
	require.Contains(t, ran, Token(99))
}
