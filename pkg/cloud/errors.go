package cloud

import (
	"errors"
	"fmt"
)

// Kind says what a caller can do about an error.
type Kind int

// The kinds of error. An error without one is Internal.
const (
	// Internal is a failure that fits no other kind.
	Internal Kind = iota
	// Invalid means the request can never succeed as written.
	Invalid
	// OutOfRange means the size asked for is not possible.
	OutOfRange
	// NotFound means the cloud confirmed that the object is not there, or its ID can name nothing.
	NotFound
	// AlreadyExists means the name is taken by something that differs from the request.
	AlreadyExists
	// Precondition means something else must change first; the message says what.
	Precondition
	// Exhausted means a VM has no free slot, or a place has no room for a new disk. It never means throttling.
	Exhausted
	// Unauthenticated means the cloud refused the login.
	Unauthenticated
	// Denied means the account lacks a right.
	Denied
	// Busy means other work on the same object is under way.
	Busy
	// Unavailable means nothing was changed, and a later try may work.
	Unavailable
	// Uncertain means a write was sent and may have taken effect, or still may.
	Uncertain
)

type kindError struct {
	error
	kind Kind
}

func (e kindError) Unwrap() error { return e.error }

// Errorf is fmt.Errorf with a kind. It overrides the kind of a wrapped error.
// A message names the object, the cause and the next step.
func Errorf(kind Kind, format string, args ...any) error {
	return kindError{fmt.Errorf(format, args...), kind}
}

// KindOf returns the outermost kind in err's chain.
func KindOf(err error) Kind {
	found, _ := errors.AsType[kindError](err)
	return found.kind
}

type blamedError struct {
	error
	disk DiskID
}

func (e blamedError) Unwrap() error { return e.error }

// Blame marks the one disk that made a DiskChange fail, so that the rest of the
// change can be sent again without it.
func Blame(disk DiskID, err error) error {
	return blamedError{err, disk}
}

// Culprit returns the disk that Blame marked in err's chain.
func Culprit(err error) (DiskID, bool) {
	found, ok := errors.AsType[blamedError](err)
	return found.disk, ok
}
