// Package release tells which etcd releases have a fix that was made in several series.
package release

import "github.com/coreos/go-semver/semver"

// Has reports whether version has a fix, given the first release with it in each series
// that got it, oldest first. Later series have it from the start. An unreadable version has none.
func Has(version string, fixedIn ...string) bool {
	v, err := semver.NewVersion(version)
	if err != nil {
		return false
	}
	var first *semver.Version
	for _, text := range fixedIn {
		first = semver.New(text)
		if first.Major == v.Major && first.Minor == v.Minor {
			break
		}
	}
	return !v.LessThan(*first)
}
