package sim

import (
	"maps"
	"sync"
)

// Operation sorts the calls of both clouds by what they are for.
type Operation string

// The operations. Poll is a question about a running operation.
const (
	Login          Operation = "login"
	ReadVM         Operation = "read VM"
	ReadDisk       Operation = "read disk"
	List           Operation = "list"
	Poll           Operation = "poll"
	ChangeDisks    Operation = "change VM disks"
	CreateDisk     Operation = "create disk"
	UpdateDisk     Operation = "update disk"
	DeleteDisk     Operation = "delete disk"
	CreateSnapshot Operation = "create snapshot"
	DeleteSnapshot Operation = "delete snapshot"
	Other          Operation = "other"
)

// IsWrite is true of an operation that changes a VM, a disk or a snapshot.
func (o Operation) IsWrite() bool {
	switch o {
	case ChangeDisks, CreateDisk, UpdateDisk, DeleteDisk, CreateSnapshot, DeleteSnapshot:
		return true
	default:
		return false
	}
}

// Call is one kind of round trip.
type Call struct {
	Operation Operation
	// Method is the cloud's own name for the call.
	Method    string
	Throttled bool
}

// Calls counts round trips. Its zero value is ready.
type Calls struct {
	mu     sync.Mutex
	counts Counts
}

// Record counts one round trip.
func (c *Calls) Record(call Call) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.counts == nil {
		c.counts = Counts{}
	}
	c.counts[call]++
}

// Counts returns the counts since the last Reset.
func (c *Calls) Counts() Counts {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.counts)
}

// Reset returns the counts and starts again from none.
func (c *Calls) Reset() Counts {
	c.mu.Lock()
	defer c.mu.Unlock()
	counts := c.counts
	c.counts = nil
	return counts
}

// Counts says how often each call was made.
type Counts map[Call]int

// Total counts every round trip.
func (c Counts) Total() int { return c.Where(func(Call) bool { return true }) }

// Of counts the round trips of one operation.
func (c Counts) Of(operation Operation) int {
	return c.Where(func(call Call) bool { return call.Operation == operation })
}

// Writes counts the round trips that asked for a change.
func (c Counts) Writes() int {
	return c.Where(func(call Call) bool { return call.Operation.IsWrite() })
}

// Throttled counts the round trips that were turned away for their rate.
func (c Counts) Throttled() int { return c.Where(func(call Call) bool { return call.Throttled }) }

// Where counts the round trips that match.
func (c Counts) Where(match func(Call) bool) int {
	total := 0
	for call, count := range c {
		if match(call) {
			total += count
		}
	}
	return total
}
