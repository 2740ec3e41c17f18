package azure

import (
	"time"

	"github.com/berth-csi/berth/internal/sim"
)

// Hints is a style of Retry-After on a running VM operation.
type Hints int

// The styles that have been seen in the real cloud.
const (
	// NoHints sends none.
	NoHints Hints = iota
	// ShortHints says 4 s, and then 2 s on each poll.
	ShortHints
	// LongHint is ShortHints with 37 s on the fourth poll.
	LongHint
)

// Switches choose between the ways in which the real cloud may behave, where
// nobody has established which is true.
type Switches struct {
	Hints Hints
	// OperationTime, if set, gives the time of each operation in place of the options.
	OperationTime func(sim.Operation) time.Duration
	// MetadataLag is how late instance metadata shows a change, before the
	// speed-up. Zero means half a second.
	MetadataLag time.Duration
	// CopyTime is how long a background copy goes on after its operation: that of a
	// cross-region snapshot, or of an incremental one of an Ultra or PremiumV2 disk.
	CopyTime time.Duration
	// PageSize is the most items in a page of a list. Zero means 200.
	PageSize int

	// NoAttachDetach makes this a cloud without attachDetachDataDisks.
	NoAttachDetach bool
	// UpdatesJoinNetwork makes an update of a VM need the right to join its network.
	UpdatesJoinNetwork bool
	// BareReplies answers a write to a VM with 202 and no body, and leaves the
	// result out of a finished disk operation.
	BareReplies bool
	// RefuseOverlap refuses a write to a busy VM, which otherwise preempts the running one.
	RefuseOverlap bool
	// RefuseRepeats refuses to attach an attached disk or detach an absent one.
	RefuseRepeats bool
	// DetachesFreeSlots lets a request's attaches use the slots of its detaches.
	DetachesFreeSlots bool
	// UndoFailures takes back a change that fails. Otherwise its disks stay
	// listed, and the VM is Failed.
	UndoFailures bool
	// NoDiskStatuses leaves the disks out of a VM's instance view.
	NoDiskStatuses bool
	// ConsistentVMs limits a stale read of a VM to its instance view. Otherwise the
	// whole VM is as it was before its last change.
	ConsistentVMs bool
}

// SetSwitches replaces the switches. It applies to later calls.
func (c *Cloud) SetSwitches(switches Switches) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.switches = switches
}

// AddResourceGroup makes a resource group, and its subscription if that is new.
func (c *Cloud) AddResourceGroup(subscription, name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.present[lower("/subscriptions/"+subscription)] = true
	c.present[lower(groupID(subscription, name))] = true
}

// AddLinkedResource makes the disk encryption set or disk access of that ID.
func (c *Cloud) AddLinkedResource(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.present[lower(id)] = true
}

func groupID(subscription, name string) string {
	return "/subscriptions/" + subscription + "/resourceGroups/" + name
}

func computeID(subscription, group, rest string) string {
	return groupID(subscription, group) + "/providers/Microsoft.Compute/" + rest
}
