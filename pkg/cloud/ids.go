package cloud

// VolumeID is a volume's handle as a PersistentVolume spells it. Several
// spellings can name one disk.
type VolumeID string

// DiskID is the one canonical name of a disk: two DiskIDs name the same disk
// only if they are equal. Every DiskID is also a valid VolumeID.
type DiskID string

// SnapshotID is a snapshot's handle.
type SnapshotID string

// NodeID is what a node plugin reports as its ID. Letter case has no meaning.
type NodeID string

// VMID is the one canonical name of a VM's place in the cloud. A VM that is
// rebuilt may keep its VMID, but never its VMUUID.
type VMID string

// VMUUID is the UUID that a VM's guest can read, in lower-case 8-4-4-4-12 form.
type VMUUID string

// ClusterID tells the disks of one Kubernetes cluster from those of another.
type ClusterID string

// Parameters are the keys of a StorageClass, VolumeSnapshotClass or
// VolumeAttributesClass, as the user wrote them.
type Parameters map[string]string

// VolumeContext is stored in a PersistentVolume's volumeAttributes.
type VolumeContext map[string]string

// PublishContext tells a node in which slot to look for a disk.
type PublishContext map[string]string

// Topology is a set of node labels that names a place.
type Topology map[string]string
