package cloud

import (
	"context"
	"fmt"
)

// Guest is a cloud as seen from inside one of its VMs, without credentials.
type Guest interface {
	// Identify says which VM this is.
	Identify(ctx context.Context) (GuestInfo, error)
	// Canonical returns one spelling for all that the guest knows to be the same volume.
	Canonical(volume VolumeID) VolumeID
	// Locate says where to look for a volume. A publish context with a malformed
	// slot gives Invalid. One without a slot gives another kind, unless the guest
	// can find the slot itself.
	Locate(ctx context.Context, volume VolumeID, publish PublishContext) (Slot, error)
	// Verify is true if the disk in the slot is known to be the volume, false if
	// nothing is known, and an error if it is said to be another.
	Verify(ctx context.Context, volume VolumeID, slot Slot) (bool, error)
	// AwaitProof waits a bounded time for Verify to be true, and fails only as Verify does.
	AwaitProof(ctx context.Context, volume VolumeID, slot Slot) error
}

// GuestInfo is what a node reports of its VM.
type GuestInfo struct {
	NodeID NodeID
	// UUID is as the guest reads it, which on vSphere may be byte-swapped.
	UUID     VMUUID
	Topology Topology
	// TopologyPrefix starts the keys of the node labels that belong to this cloud's driver.
	TopologyPrefix string
	// Limit is how many volumes the VM is taken to hold.
	Limit int64
}

// Slot says how to recognise a disk. It is never a device: which device fills it
// is found afresh each time. Exactly one of Serial and Address is set.
type Slot struct {
	Serial  *SlotSerial
	Address *SlotAddress
	// Bytes is the least size of the disk, or zero if that is not known.
	Bytes int64
}

// SlotSerial finds a SCSI disk by what it says of itself, wherever it is.
type SlotSerial struct {
	// NAA is the identifier in the disk's VPD page 0x83, in lower-case hex.
	NAA string
	// Vendor and HostDrivers name the SCSI devices that may be removed when dead,
	// and the hosts that may be scanned, while the disk is missing.
	Vendor      string
	HostDrivers []string
}

// SlotAddress finds a disk by its place, on SCSI or on NVMe.
type SlotAddress struct {
	LUN int
	// SCSIControllers are the VMBus device IDs of the controllers for data disks.
	SCSIControllers []string
	NVMeModel       string
	NVMeNamespace   int
}

// String names the slot for people.
func (s Slot) String() string {
	switch {
	case s.Address != nil:
		return fmt.Sprintf("LUN %d", s.Address.LUN)
	case s.Serial != nil:
		return "disk UUID " + s.Serial.NAA
	default:
		return "no slot"
	}
}
