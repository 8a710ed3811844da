package release

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestEachSeriesHasItsOwnFirstRelease(t *testing.T) {
	for version, want := range map[string]bool{
		"3.4.45": false, "3.5.29": false, "3.5.30": true, "3.6.8": false, "3.6.9": true,
		"3.7.0-alpha.0": true, "4.0.0": true, "": false, "devel": false,
	} {
		assert.Equal(t, want, Has(version, "3.5.30", "3.6.9"), version)
	}
}
