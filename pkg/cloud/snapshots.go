package cloud

import (
	"context"
	"time"
)

// Snapshotter is a back end that can snapshot disks, and whose CreateVolume
// takes a source. A SnapshotID that can name no snapshot gives NotFound.
type Snapshotter interface {
	// CreateSnapshot returns the one snapshot of that name, and takes it if need
	// be. It may return before the snapshot is Ready; the caller then repeats it.
	CreateSnapshot(ctx context.Context, request SnapshotRequest) (Snapshot, error)
	// DeleteSnapshot succeeds if the snapshot is gone.
	DeleteSnapshot(ctx context.Context, id SnapshotID) error
	GetSnapshot(ctx context.Context, id SnapshotID) (Snapshot, error)
	// ListSnapshots returns the snapshots of one volume, or with an empty source
	// those made for this cluster.
	ListSnapshots(ctx context.Context, source VolumeID) ([]Snapshot, error)
}

// SnapshotRequest asks for a snapshot.
type SnapshotRequest struct {
	// Name is the same on every retry, and may hold any text.
	Name       string
	Source     VolumeID
	Parameters Parameters
}

// Snapshot is a snapshot as the cloud has it.
type Snapshot struct {
	ID      SnapshotID
	Source  VolumeID
	Bytes   int64
	Created time.Time
	Ready   bool
	// Cluster is empty on a snapshot that Berth did not take.
	Cluster ClusterID
}
