package cloud

import (
	"context"
	"time"
)

// Volumes is the life cycle of disks. A VolumeID that can name no disk gives NotFound.
type Volumes interface {
	// CreateVolume returns the one disk of that name, and makes it if need be.
	// Once a disk may exist, every error is Uncertain until it is known not to.
	CreateVolume(ctx context.Context, request CreateRequest) (Volume, error)
	// DeleteVolume succeeds if the disk is gone. A disk that is attached, or that
	// would take snapshots with it, gives Precondition.
	DeleteVolume(ctx context.Context, id VolumeID) error
	// GetVolume reads a disk and its holders afresh. It never writes.
	GetVolume(ctx context.Context, id VolumeID) (Volume, error)
	// ListVolumes returns the disks made for this cluster and those of known that
	// exist, each once, with their holders. It makes no call per disk.
	ListVolumes(ctx context.Context, known []VolumeID) ([]Volume, error)
	// ResolveDisk returns the canonical name of a volume. It never writes, and
	// does not prove that the disk exists.
	ResolveDisk(ctx context.Context, id VolumeID) (DiskID, error)
}

// CreateRequest asks for a disk.
type CreateRequest struct {
	// Name is the same on every retry, and may hold any text.
	Name string
	Size SizeRange
	// Parameters are from the StorageClass. Mutable ones override them.
	Parameters, Mutable Parameters
	// Shared is true if several VMs are to hold the disk at once.
	Shared bool
	// At most one source is set.
	FromSnapshot SnapshotID
	FromVolume   VolumeID
	// Placements are the acceptable places, best first. None means anywhere.
	Placements []Placement
}

// SizeRange bounds a size in bytes. Zero means no bound.
type SizeRange struct {
	Required, Limit int64
}

// Placement is one place where a new disk may go.
type Placement struct {
	// Topology is empty if the request named none.
	Topology Topology
	// Nodes are the cluster's nodes in that place, if known. One without a VM is
	// passed over.
	Nodes []NodeID
}

// Volume is a disk as the cloud has it.
type Volume struct {
	// ID is the spelling to hand to Kubernetes.
	ID      VolumeID
	Disk    DiskID
	Name    string
	Bytes   int64
	Created time.Time
	// Cluster is from the disk's tag, and empty on a disk that Berth did not make.
	Cluster ClusterID
	// Context is set by CreateVolume only.
	Context VolumeContext
	// Reach lists the places that can attach the disk. None means not limited, or
	// not known; CreateVolume always knows.
	Reach []Topology
	// Holders are the VMs that have the disk attached.
	Holders []VMID
	// HoldersInDoubt is true if the disk keeps no record of its own use, so that a
	// VM which the account cannot see may have it too. PrepareAttach settles that.
	HoldersInDoubt bool
	// Shareable is true if several VMs can hold the disk at once.
	Shareable bool
	// Trouble says why the disk cannot be used at present, if the cloud knows.
	Trouble string
}

// Expander is a back end that can grow disks.
type Expander interface {
	// ExpandVolume returns the new size in bytes. It never shrinks a disk.
	ExpandVolume(ctx context.Context, id VolumeID, size SizeRange) (int64, error)
}

// Modifier is a back end that can apply a VolumeAttributesClass.
type Modifier interface {
	ModifyVolume(ctx context.Context, id VolumeID, mutable Parameters) error
}

// CapacityReporter is a back end whose room for new disks is limited and known.
type CapacityReporter interface {
	Capacity(ctx context.Context, parameters Parameters, place Placement) (Capacity, error)
}

// Capacity is the room for new disks, in bytes.
type Capacity struct {
	Available, LargestVolume int64
}
