package rpc

// Class groups calls whose durations are comparable, and whose success proves the same.
type Class uint8

const (
	// SmallRead is a linearizable read of single keys.
	SmallRead Class = iota
	// LocalRead is a small read that needs no quorum.
	LocalRead
	// SmallWrite is a small request that goes through Raft.
	SmallWrite
	// BulkRead takes a time that says more about its size than about the member.
	BulkRead
	// BulkWrite is the same for a write.
	BulkWrite
	// Other calls may wait by design. They are no load, and their silence is no evidence.
	Other
	// Classes is their number.
	Classes
)

// Bulk reports whether the class is [BulkRead] or [BulkWrite].
func (c Class) Bulk() bool { return c == BulkRead || c == BulkWrite }

// Small reports whether a call of the class should be answered about as soon as a probe.
func (c Class) Small() bool { return c <= SmallWrite }

// Writes reports whether the class is [SmallWrite] or [BulkWrite].
func (c Class) Writes() bool { return c == SmallWrite || c == BulkWrite }

// Shape is what a path could tell a call by, if it passes some and not others.
type Shape struct {
	// Method is nil for a stream, which no shape covers.
	Method *Method
	Class  Class
	// Size is about that of the request, in bytes.
	Size int
}

// Covers reports whether a path that holds calls of shape s is likely to hold the other too.
func (s Shape) Covers(other Shape) bool {
	alike := s.Class == other.Class || s.Class.Writes() && other.Class.Writes()
	return other.Method != nil && s.Method.Name == other.Method.Name && alike && other.Size >= s.Size/2
}
