package cloud

import (
	"context"
	"net/netip"
)

// Machines finds VMs and changes their disks.
type Machines interface {
	// FindVM resolves a node ID to exactly one VM. No match, or an ID that can
	// name no VM, gives NotFound; several give Precondition. It may answer from
	// the ID alone, so only a read proves that the VM exists.
	FindVM(ctx context.Context, node NodeID) (VMRef, error)
	// GetVM reads a VM afresh. If ref has a UUID and the VM there has another, it
	// gives NotFound.
	GetVM(ctx context.Context, ref VMRef) (VM, error)
	// Topology returns the labels of the VM's place.
	Topology(ctx context.Context, ref VMRef) (Topology, error)
	// PrepareAttach does the work for one disk that must precede its attach. The
	// caller runs it outside the VM's queue, so a bad disk holds up no other.
	PrepareAttach(ctx context.Context, request AttachRequest) (Attachment, error)
	// EditVM waits until the VM can take a write, and no earlier change to its
	// disks is still running, then reads it as GetVM does. Requests that arrive
	// during the wait join the same write.
	EditVM(ctx context.Context, ref VMRef) (VMEdit, error)
}

// VMEdit is a fresh reading of a VM, on which at most one change can be made.
// It holds nothing, and may be dropped.
type VMEdit interface {
	VM() VM
	// Apply makes the change in one write where the cloud allows, and returns the
	// VM once the cloud has confirmed all of it. It touches no other disk.
	//
	// After an error, any part of the change may have been made, and the caller
	// reads the VM again. Busy means that the VM changed since it was read. Blame
	// names the disk at fault where the cloud tells.
	Apply(ctx context.Context, change DiskChange) (VM, error)
}

// VMRef names a VM.
type VMRef struct {
	ID VMID
	// UUID is empty only for a disk's holder: it then means the VM now at ID.
	UUID VMUUID
}

// PowerState says whether a VM runs.
type PowerState string

// The power states. PoweredOff is reported only on the word of a live host.
const (
	PowerUnknown PowerState = "unknown"
	PoweredOn    PowerState = "on"
	PoweredOff   PowerState = "off"
)

// VM is a virtual machine as the cloud has it.
type VM struct {
	Ref VMRef
	// NodeIDs are the IDs that a node plugin on this VM may report, Berth's first.
	NodeIDs []NodeID
	// Name, HostName, Addresses and ProviderID are for people. They never choose a VM.
	Name, HostName string
	Addresses      []netip.Addr
	ProviderID     string
	Power          PowerState
	// Disks are the attached disks that could be volumes, whoever attached them.
	Disks []AttachedDisk
	// FreeSlots is how many more disks can be attached.
	FreeSlots int
	// Unfit says why no disk can be attached, and is nil on a fit VM.
	Unfit error
}

// AttachedDisk is a disk that a VM lists.
type AttachedDisk struct {
	Disk DiskID
	// Slot is the disk's place on the VM, for people: "LUN 3" or "SCSI 1:4".
	Slot    string
	Context PublishContext
	// Unconfirmed is true if the disk is listed but its attach or detach has not
	// been seen to succeed. Applying an attach or a detach of it settles that.
	Unconfirmed bool
}

// AttachRequest is a volume that is about to be attached.
type AttachRequest struct {
	Volume  VolumeID
	Context VolumeContext
	// Inspect asks for the disk to be read even if Context has all that is needed.
	Inspect bool
}

// Attachment is a disk that is ready to be attached.
type Attachment struct {
	Disk DiskID
	// Holders are the VMs that have the disk now. Without Inspect, a back end may
	// leave them out if the cloud itself refuses a second holder, harmlessly.
	Holders []VMID
	// Shareable is true if several VMs can hold the disk at once.
	Shareable bool
	// Settings pass from PrepareAttach to Apply, and mean nothing to anyone else.
	Settings map[string]string
}

// DiskChange is all the pending work for one VM. Its attaches fit the VM's free
// slots without counting on its detaches.
type DiskChange struct {
	// Attach is in order of arrival.
	Attach []Attachment
	Detach []DiskID
	// Recorded holds the slots that Kubernetes has on record for this VM, whether
	// or not the disks are still there. A disk gets its own slot back, and never
	// that of another.
	Recorded map[DiskID]PublishContext
}
